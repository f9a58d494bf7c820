"""Lets the model finish a value in its own form, and puts that in the schema's where nothing is lost."""
