"""The `choice` constraint: the reply is one of a list of texts."""

from formwork.grammar.backends import Backends, MatcherPool, Source
from formwork.grammar.constraints import Choice
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.guides.grammar import MatcherGrammar
from formwork.grammar.guides.matching import MatcherGuide
from formwork.grammar.schema.lark import literal
from formwork.grammar.text.text import check_text_limits

MAX_OPTIONS = 50_000
ENDINGS_COMPARED = 64
"""How many of a choice's shortest endings, in bytes, are compared to find the one with the fewest tokens."""


def compile_choice(constraint: Choice, backends: Backends) -> MatcherGrammar:
    options = list(dict.fromkeys(constraint.options))
    if not 1 <= len(options) <= MAX_OPTIONS:
        raise ConstraintRefused(f"A choice needs 1 to {MAX_OPTIONS:,} options, and has {len(options):,}.")
    check_text_limits("".join(options), "choice")
    for option in options:
        if not backends.retokenizer.covers(option.encode()):
            raise ConstraintRefused(f"This model has no tokens for the option {option[:100]!r}.")
    lark = f"start: OPTION\nOPTION: {' | '.join(map(literal, options))}"
    return _ChoiceGrammar(backends.compile(Source("llguidance", "lark", lark)), backends, options)


class _ChoiceGrammar(MatcherGrammar):
    def __init__(self, pool: MatcherPool, backends: Backends, options: list[str]) -> None:
        super().__init__(pool, backends)
        self._options = sorted((option.encode() for option in options), key=len)

    def find_ending(self, guide: MatcherGuide, enough: int) -> list[int] | None:
        vocabulary = self.backends.vocabulary
        written = vocabulary.text_of(guide.tokens)
        rests = [option[len(written) :] for option in self._options if option.startswith(written)]
        endings = map(self.backends.retokenizer.fewest_tokens, rests[:ENDINGS_COMPARED])
        return [*min(endings, key=len), vocabulary.stop_tokens[0]]
