"""The compiled grammar of a JSON schema constraint."""

from formwork.grammar.backends import Backends
from formwork.grammar.constraints import JsonSchema
from formwork.grammar.guides.grammar import MatcherGrammar
from formwork.grammar.guides.matching import MatcherGuide
from formwork.grammar.guides.passages import Passages
from formwork.grammar.json.checker import JsonChecker
from formwork.grammar.json.guide import SchemaGuide
from formwork.grammar.schema.plan import plan_schema


class SchemaGrammar(MatcherGrammar):
    def __init__(self, constraint: JsonSchema, backends: Backends) -> None:
        self.plan = plan_schema(constraint, backends)
        super().__init__(backends.compile(self.plan.source(backends.only), vet=False), backends)
        self.checked_on_close = self.plan.checked_on_close
        self.checker = JsonChecker(self.plan, backends)

    def plain_guide(self, passages: Passages | None) -> MatcherGuide:
        return SchemaGuide(self.pool, self.backends, self.checker, passages)
