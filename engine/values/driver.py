"""Applies the JSON repair policies to a reply as it is generated, and rolls tokens back for them."""

import re
from collections.abc import Hashable, Sequence
from itertools import repeat
from typing import NamedTuple

from formwork.engine.events import Token
from formwork.engine.request import Request, SamplingParams
from formwork.engine.values.ledger import Ledger
from formwork.engine.values.policies import policies_for
from formwork.engine.values.policy import (
    WANTS_LEGAL_MASS,
    Detour,
    Pick,
    Redact,
    Relaxation,
    Replace,
    Reply,
    Step,
)
from formwork.engine.values.scores import Scores
from formwork.grammar.guides.recovery import STOP
from formwork.grammar.json.cursor import JsonCursor
from formwork.grammar.json.frames import NOTHING_HELD
from formwork.grammar.prefixes import common_prefix
from formwork.grammar.protocols import NO_RUN, Bitmask, ForcedRun, Guide, Intervention, Value
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.retokenizer import retokenizer_for
from formwork.grammar.vocabulary.tokens import is_legal, mask_of, shared_union

# A closing quote or a space is left to the model, since its token may hold what follows too.
_HEALED = re.compile(rb'(?<!\\)"$| $')


class _Replacement(NamedTuple):
    """A repair in progress: from `start` on, the model must write one of the replacement texts."""

    start: int
    options: list[bytes]


class _FreeString(NamedTuple):
    """The cached token mask inside an unconstrained JSON string, where the repair policies can be skipped."""

    plain_tokens: Bitmask
    mask: Bitmask
    is_settled: bool
    """Whether all of the open JSON string's text so far may be streamed."""


class Driver:
    """Advances one answer through its grammar, and runs the JSON repair policies on each token.

    With no policies, it passes every call on to the grammar's `Guide`. `accept` and `truncate` try drafts,
    and leave no trace. A real token goes through `take`, and then through `review`, or `recover` if it was
    refused. While the reply `is_plain`, `confirm` makes a draft's tokens real as they stand.
    """

    def __init__(self, guide: Guide, request: Request, vocabulary: Vocabulary, limit: int) -> None:
        """Wraps a grammar matcher that has read no tokens yet. The answer has at most `limit` tokens."""
        self._guide = guide
        self._transcript = transcript = guide.transcript
        text, may_quote = (transcript.text, transcript.may_quote) if transcript else (bytearray(), False)
        self._reply = Reply(request, vocabulary, limit, text, may_quote)
        self._policies = policies_for(self._reply)
        self._vocabulary = vocabulary
        self._retokenizer = retokenizer_for(vocabulary)
        self._scores = Scores(request, vocabulary.pieces)
        self._ledger = Ledger(self._reply)
        self._num_given = 0
        self._replacement: _Replacement | None = None
        self._revised: set[Hashable] = set()
        self._relaxed: tuple[JsonCursor | None, list[Relaxation]] = None, []
        """The last place in the JSON at which the value policies were asked to relax the mask, and how."""
        self._free_string: _FreeString | None = None
        self._settled = 0
        self._plain_sampling = request.sampling, False
        self.is_plain = not self._scores.are_wanted and self.is_idle()
        """Whether the next token can take the fast path: no repair is active and no logprobs are needed."""

    @property
    def position(self) -> int:
        return len(self._reply.tokens)

    @property
    def is_in_form(self) -> bool:
        """Whether the reply follows its schema now.

        False while the model writes a value that will be repaired.
        """
        return not self._reply.detours

    @property
    def cut_short(self) -> bool:
        return self._guide.cut_short

    @property
    def interventions(self) -> tuple[Intervention, ...]:
        return self._ledger.interventions() + self._guide.interventions

    def is_idle(self) -> bool:
        """Whether no repair policy has anything to revise in the reply so far, draft tokens included."""
        for policy in self._policies:  # noqa: SIM110 (a generator takes twice as long)
            if not policy.is_idle():
                return False
        return True

    def release(self) -> None:
        self._guide.release()

    def give(self, tokens: Sequence[int]) -> bool:
        """Feeds the grammar the answer's prefilled tokens, which are never repaired.

        False if they are invalid.
        """
        self._num_given = len(tokens)
        self._reply.steps += [Step(Pick(t, "forced", None), None, Token(t, "forced", b"")) for t in tokens]
        return all(map(self._advance, tokens))

    def sampling(self) -> tuple[SamplingParams, bool]:
        """Returns the next token's sampling settings, and whether to measure legal tokens' probability."""
        if self.is_plain:
            return self._plain_sampling
        value = self._value()
        return self._scores.sampling(value, self._wanted(value))

    def scores_forced_token(self) -> bool:
        """Whether the model must score the next token although the grammar forces it."""
        if self.is_plain:
            return False
        value = self._value()
        if self._scores.scores_forced_token(value):
            return True
        is_inside = (value and value.written) or (self._replacement and self._rests())
        return bool(is_inside and self._wanted(value) & WANTS_LEGAL_MASS)

    def fill_mask(self, mask: Bitmask) -> None:
        if self._reply.detours:
            self._reply.detours[-1].relaxation.fill_detour_mask(mask)
            return
        self._guide.fill_mask(mask)
        if rests := self._rests():
            tokens = [token for rest in rests for token in self._retokenizer.index.along(rest)]
            mask &= mask_of([*tokens, *(self._vocabulary.stop_tokens if STOP in rests else ())], len(mask))
        elif (relaxations := self._open_relaxations()) and mask.any():
            for relaxation in relaxations:
                for extra in relaxation.extra_tokens():
                    mask |= extra

    def known_mask(self) -> Bitmask | None:
        """Returns the next token's mask if the grammar has it cached, or else None.

        It must not be changed.
        """
        if self._free_string:
            return self._free_string.mask
        if self._reply.detours or (self._replacement and self._rests()):
            return None
        if (mask := self._guide.known_mask()) is None:
            return None
        relaxations = self._open_relaxations()
        is_steady = len(relaxations) == 1 and relaxations[0].is_steady if self._policies else True
        for relaxation in relaxations:
            for extra in relaxation.extra_tokens():
                mask = shared_union(mask, extra)
        if (
            is_steady
            and self.is_plain
            and not self._revised
            and (plain := self._guide.plain_tokens()) is not None
        ):
            self._free_string = _FreeString(plain, mask, self._settled == len(self._reply.tokens))
        return mask

    def forced_run(self) -> ForcedRun:
        if self._free_string or self._reply.detours:
            return NO_RUN
        if self._replacement and (rests := self._rests()):
            shared, position = _HEALED.sub(b"", common_prefix(rests)), self.position
            tokens = self._retokenizer.encode(self._reply.tokens, shared) if shared else None
            all(map(self.accept, tokens or self._guide.forced_run().tokens))
            run = self._reply.tokens[position:]
            self.truncate(position)
            return ForcedRun(run)
        forced = self._guide.forced_run()
        return NO_RUN if (forced.tokens or forced.healing_text) and self._doubts_forced_run() else forced

    def draft(self) -> bytes:
        """Returns text that very likely comes next in the reply, for speculative decoding. Often empty."""
        if self._free_string or self._reply.detours or self._rests():
            return b""
        if self._doubts_forced_run():
            return b"".join(map(self._reply.piece, self._guide.forced_run().tokens)).removesuffix(STOP)
        return self._guide.draft()

    def accept(self, token: int) -> bool:
        """Advances the reply by a token, or returns False and stays put if the constraint refuses it."""
        reply = self._reply
        if self._free_string and not is_legal(self._free_string.plain_tokens, token):
            self._free_string = None
        if reply.detours:
            relaxation, written, is_over = reply.detours[-1]
            if not is_over:
                self._extend_detour(relaxation, written, token)
            return not is_over
        if self._replacement and (rests := self._rests()):
            piece = reply.piece(token)
            agrees = any(rest.startswith(piece) or piece.startswith(rest) for rest in rests)
            return agrees and self._advance(token)
        return self._advance(token) or self._start_detour(token)

    def truncate(self, position: int) -> None:
        reply = self._reply
        if position < len(reply.tokens):
            self._free_string = None
            del reply.detours[max(position - len(reply.offsets) + 1, 0) :]
            del reply.tokens[position:], reply.offsets[position + 1 :], reply.steps[position:]
            self._guide.truncate(len(reply.offsets) - 1)

    def take(self, pick: Pick) -> Token | None:
        """Appends a sampled or forced token to a reply.

        Returns it as the client will get it, or None if the grammar refuses it.
        """
        value = None if self.is_plain else self._value()
        if not self.accept(pick.token):
            return None
        token = self._scores.token(pick, value)
        self._reply.steps.append(Step(pick, value, token))
        return token

    def confirm(self, picks: Sequence[Pick]) -> list[Token]:
        """Records verified draft tokens as part of the reply, in bulk. No repair policy may be active."""
        pieces = self._vocabulary.pieces
        tokens = [Token(pick.token, pick.origin, pieces[pick.token]) for pick in picks]
        self._reply.steps += map(Step, picks, repeat(None), tokens)
        return tokens

    def review(self) -> bool:
        """Lets the JSON repair policies inspect the reply's last token.

        True if they rolled the reply back.
        """
        if self.is_idle():
            self.is_plain = not self._scores.are_wanted
            return False
        self.is_plain, self._free_string = False, None
        detours = self._reply.detours
        if (cursor := self._cursor()) is None or (detours and not detours[-1].is_over):
            return False
        for policy in [detours[-1].relaxation.policy] if detours else self._policies:
            match policy.review(cursor):
                case Redact() as redaction:
                    self._ledger.note_redaction(redaction)
                case Replace() as replacement:
                    self._replace(self._in_layout(replacement, cursor))
                    return True
        return False

    def recover(self, refused: int | None) -> None:
        """Rolls the reply back to sample again, after a refused token or a dead end (None)."""
        self._free_string = None
        if self._replacement and self._rests():
            # The constraint has no room for the replacement, so the mask alone decides.
            self._ledger.abandon_last()
            self._go_back(max(self._reply.position_of(self._replacement.start), self._num_given))
        else:
            self._hold()
            self._go_back(self._guide.recover(refused))
            self._ledger.forget_after(self.position - self._guide.cut_short)
        self._replacement = None

    def settle(self, ended: bool) -> int:
        """Finalizes the reply's tokens that no repair can change any more, and returns their count."""
        if ended:
            return self._ledger.settle(len(self._reply.offsets) - 1)
        if self._free_string and self._free_string.is_settled:
            self._settled = self._ledger.settle(len(self._reply.tokens))
        else:
            self._hold()
            self._settled = self._ledger.settle(max(self._guide.settled, self._num_given))
        return self._settled

    def _advance(self, token: int) -> bool:
        if not self._guide.accept(token):
            return False
        reply = self._reply
        reply.tokens.append(token)
        reply.offsets.append(len(reply.text))
        return True

    def _go_back(self, position: int) -> None:
        self.truncate(position)
        self._ledger.truncate(position)
        departures = self._reply.departures
        while departures and next(reversed(departures)) >= position:
            departures.popitem()

    def _cursor(self) -> JsonCursor | None:
        """Returns the reply's current place in its JSON, for the repair policies.

        None outside JSON, and while the JSON is being closed at the token limit.
        """
        if not self._policies or self._transcript is None or self._guide.cut_short:
            return None
        cursor = None if self._transcript.has_stopped else self._transcript.cursor()
        return cursor if isinstance(cursor, JsonCursor) else None

    def _value(self) -> Value | None:
        return None if self._reply.detours or (self._replacement and self._rests()) else self._guide.value()

    def _wanted(self, value: Value | None) -> int:
        wanted = 0
        for policy in self._policies:
            wanted |= policy.wants_scores(value)
        return wanted

    def _hold(self) -> None:
        """Marks the offset from which the reply may still be repaired, so that it isn't streamed yet."""
        if self._transcript is None:
            return
        held = self._replacement.start if self._replacement and self._rests() else NOTHING_HELD
        if cursor := self._cursor():
            for relaxation in self._relaxations(cursor):
                held = min(held, relaxation.start)
            for policy in self._policies:
                held = min(held, policy.held(cursor))
        self._transcript.held_from = held

    def _relaxations(self, cursor: JsonCursor) -> list[Relaxation]:
        if self._relaxed[0] is not cursor:
            relaxations: list[Relaxation] = []
            for policy in self._policies:
                relaxations += policy.relax(cursor)
            self._relaxed = cursor, relaxations
        return self._relaxed[1]

    def _open_relaxations(self) -> list[Relaxation]:
        if (cursor := self._cursor()) is None:
            return []
        relaxations, revised = self._relaxations(cursor), self._revised
        return [each for each in relaxations if each.key not in revised] if revised else relaxations

    def _doubts_forced_run(self) -> bool:
        return any(each.doubts_forced_run for each in self._open_relaxations())

    def _start_detour(self, token: int) -> bool:
        for relaxation in self._open_relaxations():
            if any(is_legal(extra, token) for extra in relaxation.extra_tokens()):
                # A token of the guide's own mask has failed a value check, which `recover` deals with.
                mask = self._vocabulary.empty_mask()
                self._guide.fill_mask(mask)
                if is_legal(mask, token):
                    return False
                self._extend_detour(relaxation, bytes(self._reply.text[relaxation.start :]), token)
                return True
        return False

    def _extend_detour(self, relaxation: Relaxation, written: bytes, token: int) -> None:
        reply = self._reply
        written += reply.piece(token) if reply.tokens else reply.piece(token).lstrip()
        reply.tokens.append(token)
        is_last = reply.is_at_limit or written.endswith(STOP)
        is_over = is_last or relaxation.is_over(written, len(reply.detours) + 1)
        reply.detours.append(Detour(relaxation, written, is_over))

    def _in_layout(self, revision: Replace, cursor: JsonCursor) -> Replace:
        """Strips the leading space from a repair's replacement text, if the grammar allows no space there."""
        is_before_value = revision.start == len(self._reply.text) and cursor.scan.scalar is None
        if not (is_before_value and revision.options and revision.options[0].startswith(b" ")):
            return revision
        if any(map(self._guide.accept, self._retokenizer.index.within(b" "))):
            self._guide.truncate(len(self._reply.offsets) - 1)
            return revision
        return revision._replace(options=[option.lstrip() for option in revision.options])

    def _replace(self, revision: Replace) -> None:
        """Starts a repair: rolls the reply back to the first token that differs from a replacement text."""
        reply, start = self._reply, revision.start
        text, given = bytes(reply.text[start:]), bytes(reply.text[start : reply.offsets[self._num_given]])
        options = [each for each in revision.options if each.startswith(given) or given.startswith(each)]
        agreed = start + len(common_prefix([text, *options]))
        position = max(reply.position_of(agreed), self._num_given)
        kept = min(reply.offsets[position], start)
        lead = bytes(reply.text[kept:start])
        self._revised.add(revision.key)
        self._ledger.note_replacement(revision)
        if revision.options and not options:
            self._ledger.abandon_last()
        departure = reply.steps[len(reply.offsets) - 1] if reply.detours else None
        self._go_back(position)
        if departure and options:
            reply.departures[position] = departure
        self._replacement = _Replacement(kept, [lead + each for each in options]) if options else None

    def _rests(self) -> list[bytes]:
        """Returns the texts that may come next in the reply, while a repaired value is being written."""
        if self._replacement is None:
            return []
        (start, options), reply = self._replacement, self._reply
        if len(reply.text) < start or (reply.tokens and reply.piece(reply.tokens[-1]) == STOP):
            return []
        if any(reply.text.startswith(option, start) for option in options):
            return []
        written = bytes(reply.text[start:])
        return [option[len(written) :] for option in options if option.startswith(written)]
