"""The repair policy that rewrites JSON values into the format that the schema requires."""

import math
import weakref
from collections.abc import Sequence

from formwork.engine.values.policy import (
    WANTS_LEGAL_MASS,
    WANTS_RIVALS,
    Relaxation,
    Replace,
    Reply,
    ValuePolicy,
)
from formwork.engine.values.rewriting.forms import FreeString, OwnForm
from formwork.engine.values.rewriting.places import Places
from formwork.grammar.json.cursor import JsonCursor
from formwork.grammar.protocols import Value


class Rewriting(ValuePolicy):
    """The repair that converts a value from the format that the model used into the one the schema requires.

    It acts only on a token that the schema doesn't allow, so it can't change a valid value.
    """

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply)
        # A cycle would keep the request, with its images, until the next garbage collection.
        self._places = Places(weakref.proxy(self))
        self._retry: Replace | None = None
        """The pending retry of a nullable string that broke the schema, until the model begins it again."""

    def is_idle(self) -> bool:
        return not (self._retry or self.reply.detours)

    def relax(self, cursor: JsonCursor) -> Sequence[Relaxation]:
        return self._places.at(cursor)

    def wants_scores(self, value: Value | None) -> int:
        return WANTS_RIVALS | WANTS_LEGAL_MASS if self._retry and not self._has_begun(self._retry) else 0

    def review(self, cursor: JsonCursor) -> Replace | None:
        if not self.reply.detours:
            return self._null_if_likelier(self._retry) if self._retry else None
        place, written, _ = self.reply.detours[-1]
        assert isinstance(place, OwnForm)
        revision = place.rewrite(written, self.reply.request.locale)
        may_be_null = isinstance(place, FreeString) and b"null" in map(bytes.lstrip, revision.options)
        self._retry = revision if may_be_null else None
        return revision

    def _has_begun(self, retry: Replace) -> bool:
        return self.reply.text[retry.start :].lstrip() not in (b"", b'"')

    def _null_if_likelier(self, retry: Replace) -> Replace | None:
        """Replaces a retried string with null, if the model finds null likelier than a legal string."""
        if not self._has_begun(retry):
            return None
        reply, self._retry = self.reply, None
        start = len(reply.text) - len(reply.text[retry.start :].lstrip())
        opening, last = reply.steps[reply.position_of(start)].pick, reply.steps[-1].pick
        if not reply.text.startswith(b'"', start) or opening.scores is None or last.scores is None:
            return None
        string = math.exp(opening.scores.chosen + (0 if last is opening else last.scores.legal))
        rivals = ((reply.piece(token).lstrip(), logprob) for token, logprob in opening.scores.top)
        null = sum(math.exp(logprob) for text, logprob in rivals if text and b"null".startswith(text[:4]))
        return (
            retry._replace(options=[bytes(reply.text[retry.start : start]) + b"null"])
            if null > string
            else None
        )
