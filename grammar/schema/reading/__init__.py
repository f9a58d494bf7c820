"""A schema of any draft, read into a graph that can be validated against."""
