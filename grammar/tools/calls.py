"""The grammar of a reply that may call tools."""

import numpy as np

from formwork.grammar.backends import Backends, MatcherPool, Source, try_source
from formwork.grammar.constraints import ToolCalls
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.guides.grammar import MatcherGrammar
from formwork.grammar.guides.matching import MatcherGuide
from formwork.grammar.guides.passages import Passages
from formwork.grammar.guides.search import search_ending
from formwork.grammar.json.checker import JsonChecker
from formwork.grammar.protocols import Bitmask
from formwork.grammar.schema.plan import Plan, plan_schema
from formwork.grammar.tools.arguments.json import JSON
from formwork.grammar.tools.checker import DocumentChecker, ToolChecker
from formwork.grammar.tools.custom import with_input_grammars
from formwork.grammar.tools.either import EitherMatcher
from formwork.grammar.tools.formats import FORMATS
from formwork.grammar.tools.guides import CallOrAnswerGuide, ToolGuide, telling_tokens
from formwork.grammar.tools.lark import ToolLark
from formwork.grammar.tools.plans import plan_tools
from formwork.grammar.tools.translation import TranslatedChecker


class ToolGrammar(MatcherGrammar):
    def __init__(self, constraint: ToolCalls, backends: Backends) -> None:
        form, vocabulary = FORMATS[constraint.format], backends.vocabulary
        plans = plan_tools(constraint, backends)
        answer = None if constraint.required else constraint.answer
        answer_plan = None if answer is None else plan_schema(answer, backends)
        self._markers = _special_markers(constraint, backends)
        self._call_starts: Bitmask | None = None
        """The mask of tokens that start a call, if a call can be told from an answer by its first token."""
        super().__init__(self._compile(constraint, plans, answer_plan, backends), backends)
        checkers: dict[str | None, DocumentChecker] = {}
        for name, plan in plans.items():
            checker = JsonChecker(plan, backends)
            checkers[name] = checker if form.arguments is JSON else TranslatedChecker(checker, vocabulary)
        if answer_plan:
            checkers[None] = JsonChecker(answer_plan, backends)
        self._checker = ToolChecker(constraint, checkers, vocabulary)
        self.checked_on_close = (
            *(
                f"/tools/{index}/parameters{pointer}"
                for index, plan in enumerate(plans.values())
                for pointer in plan.checked_on_close
            ),
            *(answer_plan.checked_on_close if answer_plan else ()),
        )

    def plain_guide(self, passages: Passages | None) -> MatcherGuide:
        markers = list(self._markers.values())
        if self._call_starts is None:
            return ToolGuide(self.pool, self.backends, self._checker, passages, markers)
        return CallOrAnswerGuide(
            self.pool, self.backends, self._checker, passages, markers, self._call_starts
        )

    def find_ending(self, guide: MatcherGuide, enough: int) -> list[int] | None:
        return search_ending(guide, enough, list(self._markers.values()))

    def _compile(
        self, constraint: ToolCalls, plans: dict[str, Plan], answer: Plan | None, backends: Backends
    ) -> MatcherPool:
        form = FORMATS[constraint.format]
        # The worker's vocabulary has no special tokens, so it gets the markers as text.
        as_text = Source("llguidance", "lark", ToolLark(constraint, {}).text(plans, answer))
        try:
            backends.workers.call(try_source, as_text)
        except ConstraintRefused as error:
            raise ConstraintRefused(f"The tools are too large together. Offer fewer. {error}") from None
        lark = ToolLark(constraint, self._markers).text(plans, answer)
        calls = backends.backend("llguidance").compile(Source("llguidance", "lark", lark))
        calls = with_input_grammars(calls, constraint, list(self._markers), backends)
        if answer is None or form.before_answer:
            return backends.pool(calls)
        if not form.first_head(constraint.tools[0]).startswith("{"):
            # The table is built here, and not in the middle of a step.
            self._call_starts = np.empty_like(telling_tokens(backends.vocabulary))
            calls().fill_mask(self._call_starts)
        source = answer.source(backends.only)
        answers = backends.backend(source.backend).compile(source)
        return backends.pool(lambda: EitherMatcher(calls(), answers()))


def _special_markers(constraint: ToolCalls, backends: Backends) -> dict[str, int]:
    vocabulary = backends.vocabulary
    tokens = {
        marker: vocabulary.tokenizer.token_to_id(marker) for marker in FORMATS[constraint.format].markers
    }
    return {marker: token for marker, token in tokens.items() if token in vocabulary.special_tokens}
