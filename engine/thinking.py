"""The thinking that a model may write before its answer."""

from dataclasses import dataclass, replace
from functools import lru_cache

from formwork.grammar.constraints import Constraint, ToolCalls
from formwork.grammar.protocols import Bitmask
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.tokens import mask_of

ANSWER_TOKENS = 256
"""The tokens to reserve for a constrained answer, so that the model's thinking can't use them up."""


def needs_answer(constraint: Constraint | None) -> bool:
    """Whether a constraint requires an answer, so that a reply can't validly end while still thinking."""
    if isinstance(constraint, ToolCalls):
        return constraint.required or constraint.answer is not None
    return constraint is not None


@dataclass(frozen=True)
class Thinking:
    """The markup and the token budget of a reasoning model's thinking block, which the text `end` closes."""

    end: str
    budget: int | None = None
    gap: str = ""
    """The forced whitespace or markup between the end of the thinking block and the answer."""
    start: str = ""
    """The text with which the model may open the thinking block. Empty if the prompt has opened it."""

    def opening_tokens(self, vocabulary: Vocabulary) -> tuple[int, ...]:
        return _encode_markup(self.start, vocabulary)

    def closing_tokens(self, vocabulary: Vocabulary) -> tuple[int, ...]:
        """Returns the tokens that force the thinking block to close.

        They start with a line break, without which the model reads the end marker as a new turn.
        """
        return _encode_markup(f"\n{self.end}{self.gap}", vocabulary)

    def most_tokens(self, vocabulary: Vocabulary) -> int:
        """Returns the most tokens that a thinking block with a budget can take, with its markup."""
        thought = max(self.budget or 0, len(self.opening_tokens(vocabulary)))
        return thought + len(self.closing_tokens(vocabulary))

    def is_too_costly(self, limit: int, vocabulary: Vocabulary) -> bool:
        """Whether an empty thinking block's markup alone would take over a quarter of `limit`."""
        return replace(self, budget=0).most_tokens(vocabulary) > limit // 4

    def within(self, limit: int, vocabulary: Vocabulary) -> "Thinking":
        """Returns these thinking settings with a token budget that leaves half of `limit` for the answer.

        A budget that the request set stays, if it leaves `ANSWER_TOKENS`.
        """
        if self.budget is not None and self.most_tokens(vocabulary) + ANSWER_TOKENS <= limit:
            return self
        half = max(0, limit // 2 - len(self.closing_tokens(vocabulary)))
        return replace(self, budget=half if self.budget is None else min(half, self.budget))


class ThinkingState:
    """Tracks whether a reply is inside its thinking block, token by token, with support for rollback."""

    def __init__(self, thinking: Thinking | None, vocabulary: Vocabulary) -> None:
        self._thinking = thinking or Thinking("")
        self._vocabulary = vocabulary
        self._opening = self._thinking.opening_tokens(vocabulary)
        self._at_first = None if thinking and not self._opening else 0
        self._length = 0
        self._pieces: list[bytes] = []
        self.answer_start: int | None = self._at_first
        """The position in the reply at which the answer starts. None while the model is still thinking."""
        self.active = self.answer_start is None
        """Whether the reply is inside its thinking block, where no constraint holds."""

    def claims(self, token: int) -> bool:
        """Whether this next token would belong to the thinking block, so that the grammar must not see it."""
        return self.active or (self._may_open and token == self._opening[0])

    def accept(self, token: int) -> None:
        if self.claims(token):
            self._pieces.append(self._vocabulary.pieces[token])
            self.answer_start = len(self._pieces) if self._rest_of_gap() == b"" else None
            self.active = self.answer_start is None
        self._length += 1

    def truncate(self, length: int) -> None:
        self._length = min(self._length, length)
        if length < len(self._pieces):
            del self._pieces[length:]
            self.answer_start = None if length else self._at_first
            self.active = self.answer_start is None

    def forced_tokens(self) -> list[int] | None:
        """Returns the markup tokens that the thinking block forces from here.

        None where the answer has begun, and its guide decides.
        """
        if not self.active:
            return [] if self._may_open else None
        if self._length < len(self._opening):
            return list(self._opening[self._length :])
        if rest := self._rest_of_gap():
            return list(_encode_markup(rest.decode(), self._vocabulary))
        spent = self._thinking.budget is not None and self._length >= self._thinking.budget
        return list(self._thinking.closing_tokens(self._vocabulary)) if spent else []

    def instead_of(self, token: int) -> list[int]:
        """Returns the tokens that close the thinking block if the model sampled a stop token inside it.

        Stopping there would leave a constrained reply with no answer. For any other token the list is empty.
        """
        if self.active and token in self._vocabulary.stop_tokens:
            return list(self._thinking.closing_tokens(self._vocabulary))
        return []

    def relax(self, mask: Bitmask) -> None:
        """Adds to a guide's mask the token that opens a thinking block, if the model may still do so."""
        if self._may_open:
            mask |= mask_of(self._opening[:1], len(mask))

    @property
    def _may_open(self) -> bool:
        return not self._length and bool(self._opening)

    def _rest_of_gap(self) -> bytes | None:
        """Returns the markup that is still due between the thinking's end and the answer.

        None before that end.
        """
        end, gap = self._thinking.end.encode(), self._thinking.gap.encode()
        # A token has at least one byte, so these hold all of both.
        _, found, written = b"".join(self._pieces[-len(end) - len(gap) :]).partition(end)
        if not found:
            return None
        return gap[len(written) :] if gap.startswith(written) else b""


@lru_cache(maxsize=64)
def _encode_markup(text: str, vocabulary: Vocabulary) -> tuple[int, ...]:
    """Tokenizes thinking markup with its special tokens, and without the space that SentencePiece adds."""
    tokens = vocabulary.tokenizer.encode(text, add_special_tokens=False).ids
    return tuple(token for token in tokens if " " in text or vocabulary.pieces[token] != b" ")
