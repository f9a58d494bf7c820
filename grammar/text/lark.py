"""A grammar in Lark, matched by llguidance."""

import re

from formwork.grammar.backends import Backends, Source
from formwork.grammar.constraints import Lark
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.guides.grammar import MatcherGrammar
from formwork.grammar.text.text import check_satisfiable, check_text_limits

_PART = re.compile(
    r"""(?:\#|//)[^\n]* | "(?>(?:\\.|[^"\\\n])*)" | /(?>(?:\\.|[^/\\\n])+)/
      | (?P<unsupported> %llguidance | <[^<>\s]++> | \b(?:stop|max_tokens|temperature)(?=[ \t]*=) )""",
    re.VERBOSE,
)


def compile_lark(constraint: Lark, backends: Backends) -> MatcherGrammar:
    check_text_limits(constraint.text, "grammar")
    text = backends.workers.call(_supported, constraint.text)
    pool = backends.compile(Source("llguidance", "lark", text))
    check_satisfiable(pool, backends, "grammar")
    return MatcherGrammar(pool, backends)


def _supported(text: str) -> str:
    """Refuse llguidance's extensions that can't be rolled back, or that go beyond matching text."""
    text = text.removeprefix("\ufeff")
    for part in _PART.finditer(text):
        if part["unsupported"]:
            line = text.count("\n", 0, part.start()) + 1
            raise ConstraintRefused(
                f"The Lark grammar has `{part[0][:50]}` on line {line}. Special tokens, `%llguidance` and "
                "the options `stop`, `max_tokens` and `temperature` are not supported. Remove it."
            )
    return text
