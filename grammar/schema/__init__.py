"""JSON schemas at compile time. `grammar.json` holds what happens during generation.

`reading` turns a schema into a graph. `resolving` multiplies its combinators out into the `forms` that
each value may take. Those give a `plan`: a grammar for the masks, and value checks for the rest.
"""
