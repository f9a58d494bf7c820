"""Resolves a schema's combinators into the alternatives that each value may take."""
