"""JSON schemas.

A schema is read into a graph (`graph`), its combinators are multiplied out (`alternatives`) into the
forms that each value may take (`slots`), and those give a `plan`: a plain schema for an engine's mask,
and the value checks for the rest. During generation a `watcher` runs those checks.
"""

from formwork.grammar.backends import Backends
from formwork.grammar.constraints import JsonSchema
from formwork.grammar.guides.guide import MatcherGrammar, MatcherGuide
from formwork.grammar.guides.watched import WatchedGuide
from formwork.grammar.json.layout import Layout
from formwork.grammar.json.watcher import JsonWatcher
from formwork.grammar.schema.plan import Plan, plan_schema

__all__ = ["JsonWatcher", "Plan", "SchemaGrammar", "plan_schema"]


class SchemaGrammar(MatcherGrammar):
    def __init__(self, constraint: JsonSchema, backends: Backends) -> None:
        self.plan = plan_schema(constraint, backends)
        super().__init__(backends.compile(self.plan.source(backends.only), vet=False), backends)
        self.checked_on_close = self.plan.checked_on_close
        self.watcher = JsonWatcher(self.plan, backends)

    def plain_guide(self) -> MatcherGuide:
        return WatchedGuide(self.pool, self.backends, self.watcher, Layout())
