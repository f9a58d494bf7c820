"""The llguidance grammar backend. Its fuel limits bound the work of every token mask."""

import re
from collections.abc import Callable
from functools import partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from formwork.grammar.backends.source import MAX_FORCED_BYTES, Source
from formwork.grammar.errors import ConstraintRefused, ConstraintUnmet
from formwork.grammar.protocols import Bitmask, Matcher
from formwork.grammar.vocabulary import Vocabulary

NO_FORCING = '%llguidance {"no_forcing": true}'
"""The llguidance option that keeps every spelling of forced text in the mask, for drafts and retries."""
LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=1_000_000,
    step_max_items=500_000,
    verbose_errors=False,
)


class _TokenTable:
    """The vocabulary in the form that llguidance's `TokenizerWrapper` reads.

    Under `NO_FORCING` it is never asked to encode.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.eos_token_id = vocabulary.stop_tokens[0]
        self.tokens = vocabulary.pieces
        self.special_token_ids = sorted(vocabulary.special_tokens)

    def __call__(self, text: bytes) -> list[int]:
        return []


class LlguidanceBackend:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._stop_tokens = frozenset(vocabulary.stop_tokens)
        self.tokenizer = LLTokenizer(
            TokenizerWrapper(_TokenTable(vocabulary)),
            eos_token=list(vocabulary.stop_tokens),
            slices=LLTokenizer.json_slices(),
        )

    def compile(self, source: Source) -> Callable[[], Matcher]:
        lark = f"start: %json {source.text}" if source.form == "json_schema" else source.text
        grammar = LLMatcher.grammar_from_lark(f"{lark}\n{NO_FORCING}")
        pristine = LLMatcher(self.tokenizer, grammar, log_level=0, limits=LIMITS)
        if pristine.is_error():
            # The lines after the cause quote the grammar, which the user didn't write.
            cause = re.split(r"\n +\d+ \|", pristine.get_error())[0].strip()[:500]
            raise ConstraintRefused(f"The constraint can't be compiled: {cause}")
        # llguidance arms its limit on lexer states with the first mask. Until then, forced text is unbounded.
        armed = pristine.deep_copy()
        armed.compute_bitmask()
        return partial(LlguidanceMatcher, pristine if armed.is_error() else armed, self._stop_tokens)


class LlguidanceMatcher:
    def __init__(self, pristine: LLMatcher, stop_tokens: frozenset[int]) -> None:
        self._pristine = pristine
        self._stop_tokens = stop_tokens
        self._matcher = pristine.deep_copy()
        self._tokens: list[int] = []
        self._stopped = False
        self._masked_at = 0
        """How many tokens the llguidance matcher had accepted when it last computed a mask."""
        self._fork: int | None = None
        """The lowest token count that the matcher has been rolled back to since its last mask."""

    def fill_mask(self, mask: Bitmask) -> None:
        if self._stopped:
            mask.fill(0)
            return
        self._evict_stale_mask(mask)
        self._matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if self._matcher.is_error() and "NoExtensionBias" in self._matcher.get_error():
            # llguidance takes an empty mask for an error, and never leaves an error.
            mask.fill(0)
            self._matcher = self._pristine.deep_copy()
            self._matcher.consume_tokens(self._tokens)
        self._raise_if_failed()

    def accept(self, token: int) -> bool:
        if self._stopped:
            return False
        if token in self._stop_tokens:
            self._stopped = self._matcher.is_accepting()
            return self._stopped
        if self._matcher.try_consume_tokens([token]):
            self._tokens.append(token)
            return True
        self._raise_if_failed()
        return False

    def rollback(self, count: int) -> None:
        if count and self._stopped:
            self._stopped = False
            count -= 1
        if count:
            self._matcher.rollback(count)
            del self._tokens[-count:]
            self._note_fork()

    def forced_bytes(self) -> bytes:
        forced = b"" if self._stopped else self._matcher.compute_ff_bytes()
        # 0xFF starts llguidance's spelling of a special token.
        text, special, _ = forced.partition(b"\xff")
        if special:
            # Having looked ahead over one, llguidance leaves it out of the mask until it has gone back.
            if self._tokens:
                self._matcher.rollback(1)
                self._matcher.consume_token(self._tokens[-1])
            else:
                self._matcher = self._pristine.deep_copy()
        return text[:MAX_FORCED_BYTES]

    def reset(self) -> None:
        self._stopped = False
        self._tokens.clear()
        self._note_fork()
        if not self._matcher.reset():
            self._matcher = self._pristine.deep_copy()

    def _note_fork(self) -> None:
        if len(self._tokens) < (self._masked_at if self._fork is None else self._fork):
            self._fork = len(self._tokens)

    def _evict_stale_mask(self, scratch: Bitmask) -> None:
        """Makes llguidance forget its cached mask after a rollback.

        It caches the last mask by lexer state and Earley row number, and another text can reach the same two.
        A mask at the fork, which both texts share, replaces the entry.
        """
        if self._fork is not None and (since := self._tokens[self._fork :]):
            self._matcher.rollback(len(since))
            self._matcher.unsafe_compute_mask_ptr(scratch.ctypes.data, scratch.nbytes)
            self._matcher.consume_tokens(since)
        self._masked_at, self._fork = len(self._tokens), None

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:200]
            raise ConstraintUnmet(f"The constraint is too costly to match ({reason}). Simplify it.")
