"""The code that the regex, choice, EBNF and Lark constraints share."""

from formwork.grammar.backends import Backends, MatcherPool
from formwork.grammar.errors import ConstraintRefused, ConstraintUnmet

MAX_CHARACTERS = 1_000_000


def check_text_limits(text: str, what: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise ConstraintRefused(f"The {what} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ConstraintRefused(f"The {what} holds a lone surrogate, which is not text.") from None


def check_satisfiable(pool: MatcherPool, backends: Backends, what: str) -> None:
    mask = backends.vocabulary.empty_mask()
    matcher = pool.checkout()
    try:
        matcher.fill_mask(mask)
    except ConstraintUnmet as error:
        raise ConstraintRefused(str(error)) from None
    finally:
        pool.checkin(matcher)
    if not mask.any():
        raise ConstraintRefused(f"The {what} matches no text that this model can write.")
