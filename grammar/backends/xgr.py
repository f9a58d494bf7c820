"""The xgrammar grammar backend. Importing this module imports torch."""

from collections.abc import Callable
from functools import partial

import xgrammar

from formwork.grammar.backends.bytes import byte_vocabulary
from formwork.grammar.backends.source import MAX_FORCED_BYTES, Source
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.protocols import Bitmask, Matcher
from formwork.grammar.vocabulary import Vocabulary

RULE_CACHE_BYTES = 64 << 20


class XgrammarBackend:
    def __init__(self, vocabulary: Vocabulary) -> None:
        # A token without text is never legal, which keeps special tokens out of strings.
        special = vocabulary.special_tokens
        pieces = [b"" if token in special else piece for token, piece in enumerate(vocabulary.pieces)]
        info = xgrammar.TokenizerInfo(
            pieces, vocab_size=vocabulary.size, stop_token_ids=list(vocabulary.stop_tokens)
        )
        # A mask over single bytes costs too little to keep, in the server and in each worker.
        cache_bytes = 0 if vocabulary is byte_vocabulary() else RULE_CACHE_BYTES
        self.compiler = xgrammar.GrammarCompiler(
            info, max_threads=1, cache_limit_bytes=cache_bytes, enable_dynamic_compilation=True
        )
        self._size = vocabulary.size
        self._textless = frozenset(token for token, piece in enumerate(pieces) if not piece).difference(
            vocabulary.stop_tokens
        )

    def compile(self, source: Source) -> Callable[[], Matcher]:
        try:
            if source.form == "json_schema":
                compiled = self.compiler.compile_json_schema(source.text, strict_mode=False)
            else:
                compiled = self.compiler.compile_grammar(source.text)
        except RuntimeError as error:
            raise ConstraintRefused(f"The constraint can't be compiled: {str(error).strip()[:500]}") from None
        return partial(XgrammarMatcher, compiled, self._textless, self._size)


class XgrammarMatcher:
    def __init__(self, compiled: xgrammar.CompiledGrammar, textless: frozenset[int], size: int) -> None:
        self._matcher = xgrammar.GrammarMatcher(compiled)
        self._textless = textless
        self._last_word = (1 << size % 32) - 1 if size % 32 else -1

    def fill_mask(self, mask: Bitmask) -> None:
        if self._matcher.is_terminated():
            mask.fill(0)
        else:
            self._matcher.fill_next_token_bitmask(mask)
            # xgrammar can leave the bits past the last token set.
            mask[-1] &= self._last_word

    def accept(self, token: int) -> bool:
        # xgrammar refuses these too, but writes a warning each time.
        if token in self._textless or self._matcher.is_terminated():
            return False
        return self._matcher.accept_token(token)

    def rollback(self, count: int) -> None:
        if count:
            self._matcher.rollback(count)

    def forced_bytes(self) -> bytes:
        if self._matcher.is_terminated():
            return b""
        return self._matcher.find_jump_forward_string().encode()[:MAX_FORCED_BYTES]

    def reset(self) -> None:
        self._matcher.reset()
