"""Keeps a request's text from being encoded as the tokens that give a prompt its structure."""

import re
from collections.abc import Iterator
from typing import Any

from formwork.server.errors import ApiError


class Escaper:
    def __init__(self, tokenizer: Any, markup: str) -> None:
        """Prepares to escape a tokenizer's special tokens, and its added tokens that occur in `markup`."""
        # Imported here, so that the server's modules load without transformers.
        from transformers.utils import chat_template_utils

        self._marking = chat_template_utils
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special]
        self._special = _any_of(special)
        self._control = _any_of(
            special + [t.content for t in added if t.content.strip() and t.content in markup]
        )

    def escape(self, value: Any) -> Any:
        """Copies a JSON value with the special tokens that its strings spell marked as plain text."""
        # Keys can't be marked, since templates look them up.
        if spelled := self._special.search("\n".join(set(_keys(value)))):
            raise ApiError(f"An object key may not spell the special token `{spelled[0]}`.")
        return self._marking.mark_control_tokens(value, self._control)

    def encode(self, prompt: str) -> list[int]:
        try:
            return self._marking.encode_marked_chat(self._tokenizer, prompt)
        except ValueError as error:
            raise ApiError(f"The conversation can't be encoded: {error}") from None


def _any_of(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)")


def _keys(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield from value
            pending += value.values()
        elif isinstance(value, list):
            pending += value
