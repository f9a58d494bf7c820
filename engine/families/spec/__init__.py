"""The terms in which a family is described. Nothing here depends on a device or names a family."""
