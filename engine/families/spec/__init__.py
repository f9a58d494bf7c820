"""The data types in which a model family is described. None depends on a device or names a family."""
