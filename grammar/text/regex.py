"""A regular expression that the whole reply matches."""

import re

from llguidance import regex_to_lark

from formwork.grammar.backends import Backends, MatcherPool, Source
from formwork.grammar.constraints import Regex
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.guides.grammar import MatcherGrammar
from formwork.grammar.guides.matching import MatcherGuide
from formwork.grammar.guides.search import search_ending
from formwork.grammar.schema.reading.patterns import shortest_match
from formwork.grammar.text.text import check_satisfiable, check_text_limits

_PART = re.compile(
    r"""(?P<unsupported> \(\?<?[=!] | \(\?P= | \(\?> | \\[1-9bBk] | (?:[*+?]|\{\d+,?\d*\})\+ )
      | (?P<kept> \\[pPxu]\{\w[\w=]*\} | \{\d+,?\d*\} )
      | (?P<at_most> \{,\d+\} )
      | (?P<set> \[\^?\]?(?:\\.|[^\]\\])*\] )
      | \\. | [{}]""",
    re.VERBOSE | re.DOTALL,
)
_IN_RUST = {"{": r"\{", "}": r"\}", r"\Z": r"\z", r"\<": "<", r"\>": ">"}
_IN_SET = re.compile(r"\\.|[\[&~]", re.DOTALL)


def compile_regex(constraint: Regex, backends: Backends) -> MatcherGrammar:
    check_text_limits(constraint.pattern, "regex")
    pattern = backends.workers.call(_translate, constraint.pattern)
    try:
        pool = backends.compile(Source("llguidance", "lark", f"start: /{pattern}/"))
    except ConstraintRefused as refusal:
        if fault := re.search(r"regex parse error:.*\nerror: (.+)", str(refusal), re.DOTALL):
            raise ConstraintRefused(backends.workers.call(_explain, constraint.pattern, fault[1])) from None
        raise
    check_satisfiable(pool, backends, "regex")
    return _RegexGrammar(pool, backends, constraint.pattern)


class _RegexGrammar(MatcherGrammar):
    def __init__(self, pool: MatcherPool, backends: Backends, pattern: str) -> None:
        super().__init__(pool, backends)
        self._pattern = pattern

    def find_ending(self, guide: MatcherGuide, enough: int) -> list[int] | None:
        return search_ending(guide, enough, example=shortest_match(self._pattern).encode())


def _translate(pattern: str) -> str:
    """Translates a regex from Python's and JavaScript's common syntax to llguidance's (Rust's)."""
    return regex_to_lark(_PART.sub(_to_rust, pattern) or "(?:)", "dw")


def _explain(pattern: str, reason: str) -> str:
    """Explains an invalid regex with Python's parser, since Rust's message points into the translated one."""
    masked = _PART.sub(lambda part: re.sub(r"\\[pPxu](?=\{)", "xx", part[0]), pattern)
    try:
        re.compile(masked)
    except re.error as error:
        if error.pos is not None and pattern:
            place = min(error.pos, len(pattern) - 1)
            return f"The regex has `{pattern[place]}` at character {place}, which breaks it: {error.msg}."
    return f"The regex is broken: {reason}."


def _to_rust(part: re.Match[str]) -> str:
    text = part[0]
    if part["unsupported"]:
        raise ConstraintRefused(
            f"The regex has `{text}` at character {part.start()}. Lookarounds, backreferences, word "
            "boundaries, atomic groups and possessive repeats can't be enforced. Rewrite it without them."
        )
    if part["at_most"]:
        return "{0" + text[1:]
    if part["set"]:
        # Rust would read these as nested sets and operations on sets.
        return "[" + _IN_SET.sub(lambda found: _IN_RUST.get(found[0], "\\" + found[0][-1]), text[1:])
    return _IN_RUST.get(text, text)
