"""Reads a schema of any draft into a graph that values can be validated against."""
