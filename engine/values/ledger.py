"""The record of the repairs made to a reply, for reporting them and for editing the streamed tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from formwork.engine.events import Token
from formwork.engine.values.policy import Redact, Replace, Reply, Slip
from formwork.engine.values.strings import string_at
from formwork.grammar.protocols import Intervention
from formwork.grammar.vocabulary.retokenizer import retokenizer_for


@dataclass
class _Entry:
    start: int
    position: int
    """The position of the reply's token at which a repair began to replace text."""
    intervention: Intervention | None
    replaced: tuple[Token, ...]
    options: Sequence[bytes] = ()
    slip: Slip | None = None
    is_abandoned: bool = False


class Ledger:
    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._entries: list[_Entry] = []
        """The repairs that have replaced text in the reply, in the order of the text."""
        self._num_settled = 0
        """How many of the recorded repairs to a reply are final."""
        self._num_sent = 0
        """How many of the reply's tokens have been sent."""
        self._redactions: list[Redact] = []
        """The pending edits to a reply's text that only the client sees, in tokens not sent yet."""
        self._redacted: list[Intervention] = []

    def note_replacement(self, revision: Replace) -> None:
        """Records that a repair replaces some of a reply's text, and drops earlier repairs of that text."""
        start, options, _, intervention, slip = revision
        position = self._reply.position_of(start)
        replaced = self._tokens_from(position) if intervention and intervention.kind != "loop_ended" else ()
        if slip and slip.written == b"".join(token.piece for token in replaced[:-1]):
            # The token that showed a word to be over is written again, and counts there.
            replaced = replaced[:-1]
        while self._entries and self._entries[-1].start >= start:
            earlier = self._entries.pop()
            if earlier.start == start and replaced:
                replaced = earlier.replaced or replaced
        self._entries.append(_Entry(start, position, intervention, replaced, options, slip))
        self._num_settled = min(self._num_settled, len(self._entries) - 1)

    def abandon_last(self) -> None:
        """Marks the latest repair of a reply's value as failed, since the constraint refused its text."""
        if self._entries:
            self._entries[-1].is_abandoned = True

    def note_redaction(self, redaction: Redact) -> None:
        """Records an edit to a reply that only the client sees, unless its first token was sent already."""
        if self._reply.position_of(redaction.start) >= self._num_sent:
            self._redactions.append(redaction)

    def truncate(self, position: int) -> None:
        """After a reply is rolled back to `position`, drops the later edits that only the client sees."""
        end = self._reply.offsets[position]
        self._redactions = [each for each in self._redactions if each.end <= end]

    def forget_after(self, position: int) -> None:
        """Forgets the repairs to a reply that began after `position`, whose tokens were taken back."""
        while self._entries and self._entries[-1].position > position:
            self._entries.pop()
        self._num_settled = min(self._num_settled, len(self._entries))

    def settle(self, position: int) -> int:
        """Finalizes a reply's tokens up to `position`. Returns how many may be sent: no edit is split."""
        reply = self._reply
        while self._redactions and self._redactions[0].start < reply.offsets[position]:
            if self._redactions[0].end > reply.offsets[position]:
                position = reply.position_of(self._redactions[0].start)
                break
            self._redact(self._redactions.pop(0))
        while self._num_settled < len(self._entries):
            entry = self._entries[self._num_settled]
            lead = reply.text[entry.start : entry.start + 64]
            first = reply.position_of(entry.start + (0 if entry.slip else len(lead) - len(lead.lstrip())))
            if first >= position:
                break
            if self._outcome(entry):
                reply.steps[first].token.replaced = entry.replaced
            self._num_settled += 1
        self._num_sent = max(self._num_sent, position)
        return position

    def interventions(self) -> tuple[Intervention, ...]:
        """Returns the repairs to report to the client: the last one for each JSON value."""
        done: dict[tuple[int | None, str], Intervention] = {}
        slips: dict[int, list[_Entry]] = {}
        for entry in self._entries:
            if outcome := self._outcome(entry):
                done[outcome.call, outcome.pointer] = outcome
                if entry.slip:
                    slips.setdefault(entry.slip.string_start, []).append(entry)
        for string_start, entries in slips.items():
            last = entries[-1].intervention
            assert last
            done[last.call, last.pointer] = replace(last, original=self._original(string_start, entries))
        return tuple((done | {(each.call, each.pointer): each for each in self._redacted}).values())

    def _outcome(self, entry: _Entry) -> Intervention | None:
        """Returns the intervention to report for a repair. A rewrite that failed becomes a `mismatch`."""
        done = entry.intervention
        if done is None or done.kind == "mismatch" or self._written_option(entry) is not None:
            return done
        return replace(done, kind="mismatch") if done.kind == "rewritten" and not entry.slip else None

    def _written_option(self, entry: _Entry) -> bytes | None:
        """Returns which of a repair's candidate texts the reply has followed so far, if any."""
        for option in () if entry.is_abandoned else entry.options:
            if option.startswith(self._reply.text[entry.start : entry.start + len(option)]):
                return option
        return None

    def _original(self, string_start: int, entries: list[_Entry]) -> str:
        """Rebuilds a JSON string as the model first wrote it, by undoing each repair inside it."""
        text = self._reply.text[string_start:]
        for entry in reversed(entries):
            if entry.slip and entry.slip.written is not None:
                start = entry.start - string_start
                text[start : start + len(self._written_option(entry) or b"")] = entry.slip.written
        return string_at(bytes(text))

    def _tokens_from(self, position: int) -> tuple[Token, ...]:
        reply = self._reply
        return tuple(replace(step.token) for step in reply.steps[position:]) if reply.request.evidence else ()

    def _redact(self, redaction: Redact) -> None:
        """Replaces some text in the tokens that the client gets, without changing the number of tokens."""
        reply, (start, end, text, intervention) = self._reply, redaction
        first, last = reply.position_of(start), reply.position_of(end - 1)
        tokens = [step.token for step in reply.steps[first : last + 1]]
        replaced = tuple(map(replace, tokens)) if reply.request.evidence else ()
        # A neighbour's redaction may have changed the first token's piece, though not its end.
        before = tokens[0].piece[: len(tokens[0].piece) - (reply.offsets[first + 1] - start)]
        after = bytes(reply.text[end : reply.offsets[last + 1]])
        for token in tokens:
            token.piece, token.belief = b"", None
        head = tokens[0]
        head.id, head.origin = retokenizer_for(reply.vocabulary).split(text)[0], "forced"
        head.piece, head.replaced = before + text, replaced
        tokens[-1].piece += after
        self._entries = [each for each in self._entries if not start <= each.start < end]
        self._num_settled = min(self._num_settled, len(self._entries))
        self._redacted.append(intervention)
