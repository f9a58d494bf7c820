"""The grammar of a JSON schema."""

from collections.abc import Sequence

from formwork.grammar.backends import Backends, MatcherPool
from formwork.grammar.constraints import JsonSchema
from formwork.grammar.guides.grammar import MatcherGrammar
from formwork.grammar.guides.matching import MatcherGuide
from formwork.grammar.guides.passages import Passages
from formwork.grammar.guides.watched import WatchedGuide
from formwork.grammar.json.guide import SchemaGuide
from formwork.grammar.json.repair.free import free_tokens
from formwork.grammar.json.repair.guide import RepairingGuide
from formwork.grammar.json.watcher import JsonWatcher
from formwork.grammar.protocols import Guide
from formwork.grammar.schema.plan import plan_schema


class JsonGrammar(MatcherGrammar):
    """A grammar whose replies hold JSON documents, in which values are repaired."""

    def __init__(self, pool: MatcherPool, backends: Backends) -> None:
        super().__init__(pool, backends)
        # The tables are built here, and not in the middle of a step.
        free_tokens(backends.vocabulary)

    def wrap(self, plain: MatcherGuide, close_within: int | None, descriptions: Sequence[str]) -> Guide:
        assert isinstance(plain, WatchedGuide)
        return RepairingGuide(
            super().wrap(plain, close_within, descriptions), plain, close_within, descriptions
        )


class SchemaGrammar(JsonGrammar):
    def __init__(self, constraint: JsonSchema, backends: Backends) -> None:
        self.plan = plan_schema(constraint, backends)
        super().__init__(backends.compile(self.plan.source(backends.only), vet=False), backends)
        self.checked_on_close = self.plan.checked_on_close
        self.watcher = JsonWatcher(self.plan, backends)

    def plain_guide(self, passages: Passages | None) -> MatcherGuide:
        return SchemaGuide(self.pool, self.backends, self.watcher, passages)
