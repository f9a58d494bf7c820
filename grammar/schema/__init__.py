"""JSON schemas at compile time. `grammar.json` holds what happens during generation.

`reading` turns a schema into a graph. `resolving` multiplies its combinators out into the `forms` that
each value may take. Those give a `plan`: a grammar for the masks, and value checks for the rest.
"""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name in ("JsonWatcher", "Plan", "SchemaGrammar", "plan_schema"):
        return getattr(
            import_module(
                "formwork.grammar.schema.plan" if name == "Plan" else "formwork.grammar.json.grammar"
            ),
            name,
        )
    raise AttributeError(name)
