"""A JSON document while it is generated. `grammar.schema` holds what happens at compile time."""
