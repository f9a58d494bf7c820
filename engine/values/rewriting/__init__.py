"""The repair that rewrites a value, such as a date, from the model's format to the schema's without loss."""
