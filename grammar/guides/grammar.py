"""The base class of compiled constraints, which builds a guide for each sequence."""

from formwork.grammar.backends import Backends, MatcherPool
from formwork.grammar.guides.closing import ClosingGuide
from formwork.grammar.guides.leading_space import LeadingSpaceGuide
from formwork.grammar.guides.matching import MatcherGuide
from formwork.grammar.guides.passages import Passages
from formwork.grammar.guides.search import search_ending
from formwork.grammar.protocols import Guide, Verdict
from formwork.grammar.vocabulary.tokens import is_legal


class MatcherGrammar:
    checked_on_close: tuple[str, ...] = ()

    def __init__(self, pool: MatcherPool, backends: Backends) -> None:
        self.pool = pool
        self.backends = backends

    def guide(self, close_within: int | None = None, source: str = "", leading_space: bool = False) -> Guide:
        plain = self.plain_guide(Passages(source))
        guide: Guide = plain if close_within is None else ClosingGuide(plain, close_within, self.find_ending)
        return LeadingSpaceGuide(guide, self.backends) if leading_space else guide

    def plain_guide(self, passages: Passages | None) -> MatcherGuide:
        """Creates a sequence's guide, without the wrappers for a token limit or a leading space."""
        return MatcherGuide(self.pool, self.backends)

    def find_ending(self, guide: MatcherGuide, enough: int) -> list[int] | None:
        return search_ending(guide, enough)

    def check(self, text: str, source: str | None = None) -> Verdict:
        guide = self.plain_guide(None if source is None else Passages(source))
        try:
            return check_text(guide, self.backends, text)
        finally:
            guide.release()


def check_text(guide: Guide, backends: Backends, text: str) -> Verdict:
    """Checks a text against a constraint token by token, through the masks as generation would."""
    vocabulary = backends.vocabulary
    mask = vocabulary.empty_mask()
    encoded = text.encode(errors="surrogatepass")
    passed = 0

    def take(token: int | None) -> bool:
        guide.fill_mask(mask)
        return token is not None and is_legal(mask, token) and guide.accept(token)

    for token, piece in _tokenize(encoded, backends):
        if take(token):
            passed += len(piece)
            continue
        # Byte by byte finds the exact place, and writes as plain text what looks like a special token.
        for byte in piece:
            if not take(backends.tokens.of_byte.get(byte)):
                return Verdict(False, len(encoded[:passed].decode(errors="ignore")))
            passed += 1
    return Verdict(True) if take(vocabulary.stop_tokens[0]) else Verdict(False, len(text))


def _tokenize(text: bytes, backends: Backends) -> list[tuple[int | None, bytes]]:
    """Splits a text into (token, bytes) pairs. If tokenizing alters it, it is one pair with no token."""
    vocabulary = backends.vocabulary
    tokens = vocabulary.tokenizer.encode(text.decode(errors="ignore"), add_special_tokens=False).ids
    pieces = [vocabulary.pieces[token] for token in tokens]
    if b"".join(pieces) != text:
        return [(None, text)]
    return [
        (None if token in vocabulary.stop_tokens else token, piece)
        for token, piece in zip(tokens, pieces, strict=True)
    ]
