"""The sequence: one reply that is being generated for a request, with its prompt."""

import logging
import secrets
from collections import deque
from collections.abc import Container
from dataclasses import dataclass
from enum import Enum, auto
from hashlib import blake2b

from formwork.engine.cache.manager import Allocation
from formwork.engine.core.constraint_state import ConstraintState
from formwork.engine.core.host_time import HostTime
from formwork.engine.errors import EngineError
from formwork.engine.events import Token
from formwork.engine.output.processor import OutputProcessor
from formwork.engine.protocols import BAD_LOGITS, Sample, SampleRow
from formwork.engine.request import Request
from formwork.engine.values.policy import Pick
from formwork.grammar.errors import GrammarError
from formwork.grammar.protocols import Bitmask
from formwork.grammar.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class SequenceStatus(Enum):
    """A sequence's state in the scheduler, such as waiting or running. Only the scheduler changes it."""

    NEW = auto()
    WAITING = auto()
    """The status of a queued sequence that has its first forced tokens, and holds no KV blocks."""
    RUNNING = auto()
    IN_FLIGHT = auto()
    """The status of a sequence that a step is working on, perhaps on another thread."""
    FINISHED = auto()


# A global is read several times as fast as an enum's attribute.
NEW, WAITING, RUNNING, IN_FLIGHT, FINISHED = SequenceStatus


@dataclass(slots=True)
class Priority:
    """A sequence's scheduling priority. Only `FairPolicy` changes it."""

    deadline: int = -1
    """The sequence's scheduling deadline, on a clock that counts scheduled tokens.

    Negative until it is queued.
    """
    is_prefilling: bool = False
    """Whether the sequence has its prompt to compute, or has been preempted since it last sampled."""
    is_heavy: bool = False


def keyed_uniform(seed: int, choice: int, position: int, retry: int) -> float:
    """Hashes a seed and a position to a random number, so batching and drafts can't change a reply."""
    digest = blake2b(f"{seed} {choice} {position} {retry}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


class Sequence:
    """One reply that is being generated: its tokens, its constraint and its part of the caches.

    Between steps, `tokens` is the prompt and the reply, and at least the last of them is uncomputed.

    Under overlap scheduling, the last may be a placeholder for a token that is still being sampled.
    """

    def __init__(
        self,
        request: Request,
        state: ConstraintState,
        output: OutputProcessor,
        allocation: Allocation,
        vocabulary: Vocabulary,
    ) -> None:
        self.request = request
        self.state = state
        self.output = output
        self.allocation = allocation
        self.status = NEW
        self.priority = Priority()
        self.tokens = list(request.prompt)
        self.num_settled = len(request.prompt)
        """How many of the sequence's tokens are final, so that no rollback can remove them."""
        self.pending_forced: deque[int] = deque()
        """The tokens that the grammar has forced, but that still wait for a pass to give their logprobs."""
        self.healing_text = b""
        """Forced text that token healing leaves to the model, since a longer token could span its end."""
        self.retries = 0
        """How often the sequence was rolled back because its constraint refused a token or allowed none."""
        self.num_cuts = 0
        """How often the sequence's tokens were taken back, for any reason."""
        self.steps_unguessed = 0
        """How many steps in a row gave this sequence neither draft tokens nor forced ones."""
        self.host_time = HostTime()
        self.next_mask: Bitmask | None = None
        """The next token's mask, filled ahead of its step if the sequence's constraint is slow."""
        self.error: Exception | None = None
        self.unscored = (
            range(0) if request.score_from is None else range(request.score_from, len(request.prompt))
        )
        """The prompt's positions whose logprobs are still wanted."""
        self._prompt_length = len(request.prompt)
        self._vocabulary = vocabulary
        self._seed = secrets.randbits(64) if request.sampling.seed is None else request.sampling.seed
        self._unsettled: list[Token] = []

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.allocation.num_computed

    @property
    def num_stable(self) -> int:
        """How many of the sequence's tokens no rollback can make the model compute again.

        Under a grammar that is one less than the final ones, since sampling anew reruns the token before.
        """
        return self.num_settled - (self.state.grammar is not None)

    @property
    def has_block_to_share(self) -> bool:
        """Whether a sequence's final tokens fill a KV block that is not in the prefix cache yet."""
        return self.num_settled >= self.allocation.next_share

    def settled_hashes(self, length: int) -> list[bytes]:
        """Returns the prefix cache's hashes for a sequence's full blocks of final tokens, up to `length`."""
        return self.allocation.hashes.up_to(self.tokens, min(length, self.num_settled))

    def reusable_hashes(self) -> list[bytes]:
        """Returns the hashes of the blocks that a sequence may take from the prefix cache.

        They end before the first token whose logits are needed.
        """
        return self.settled_hashes((self.unscored.start if self.unscored else len(self.tokens)) - 1)

    def sample_row(self, fixed: int | None) -> SampleRow:
        """Returns the sampler's inputs for the sequence's next token, after any draft tokens."""
        request, state = self.request, self.state
        sampling, position = request.sampling, len(state.tokens)
        uniform = (
            0.0 if sampling.greedy else keyed_uniform(self._seed, self.output.choice, position, self.num_cuts)
        )
        prompt, output = (request.prompt, list(state.tokens)) if sampling.penalized else ((), ())
        if not state.constrained:
            banned = self._vocabulary.stop_tokens if position < request.min_tokens else ()
            return SampleRow(sampling, uniform, prompt, output, banned, fixed)
        sampling, measures_mask = state.sampling()
        return SampleRow(sampling, uniform, prompt, output, (), fixed, measures_mask)

    def open(self) -> None:
        """Appends the tokens that the grammar forces at a reply's start, for the prompt's pass to compute."""
        self._coalesce()
        self.settle()
        self.send()

    def take_prompt_score(self, sample: Sample) -> None:
        _check_logits(sample)
        assert sample.logprobs
        self.output.prompt_logprobs.append(sample.logprobs)
        self.unscored = self.unscored[1:]

    def take(self, sample: Sample, drafted: bool) -> None:
        """Appends a sampled token and those that the grammar then forces, or rolls back if it's refused."""
        state = self.state
        if sample.token < 0:
            _check_logits(sample)
            self._recover(None)
        elif self.pending_forced:
            self._append(Pick(self.pending_forced.popleft(), "forced", sample.logprobs))
        elif state.thinking.active and state.grammar and (forced := state.thinking.instead_of(sample.token)):
            self.pending_forced += forced
        else:
            self.healing_text = b""
            self._append(Pick(sample.token, "drafted" if drafted else "sampled", sample.logprobs))
        if state.may_force or self.pending_forced:
            self._coalesce()

    def confirm(self, guesses: Container[int]) -> None:
        """Appends a verified draft to the sequence. `guesses` are the reply positions that were guessed."""
        first = len(self.tokens) - self._prompt_length
        tokens = self.state.tokens[first:]
        picks = [
            Pick(token, "drafted" if position in guesses else "forced", None)
            for position, token in enumerate(tokens, first)
        ]
        self._unsettled += self.state.driver.confirm(picks)
        self.tokens += tokens
        self.healing_text = b""

    def settle(self) -> None:
        """Hands the reply's tokens that have become final to its output processor. Any thread may call it."""
        state, output, unsettled = self.state, self.output, self._unsettled
        first, answer_start = self.num_settled - self._prompt_length, state.thinking.answer_start
        position, settled = first, state.settle()
        while position < settled and not output.hit_stop:
            output.add(unsettled[position - first], answer_start is None or position < answer_start)
            position += 1
        del unsettled[: position - first]
        self.num_settled += position - first

    def send(self) -> None:
        """Streams a reply's final tokens to the client, and its finish event if it has ended."""
        state, output = self.state, self.output
        if (output.hit_stop or state.ended) and not self.unscored:
            stopped = output.hit_stop or (state.stopped and not state.cut_short)
            output.finish("stop" if stopped else "length", state.interventions)
        else:
            output.flush()

    def note_failure(self, error: Exception) -> None:
        """Records an error that fails this sequence and no other. Any thread may call it."""
        if isinstance(error, EngineError | GrammarError):
            self.error = error
        else:
            logger.error("A sequence failed", exc_info=error)
            self.error = EngineError(
                f"Generation failed: {type(error).__name__}. The server's log has the cause."
            )

    def _coalesce(self) -> None:
        """Appends to the sequence all tokens that its constraint forces next."""
        state, pending = self.state, self.pending_forced
        while not state.ended:
            if not pending and not self.healing_text:
                tokens, self.healing_text = state.forced_run()
                pending += tokens
            if not pending or state.scores_forced_token():
                return
            self._append(Pick(pending.popleft(), "forced", None))

    def _append(self, pick: Pick) -> None:
        if (token := self.state.take(pick)) is None:
            self._recover(pick.token)
            return
        self.tokens.append(pick.token)
        self._unsettled.append(token)
        if self.state.review():
            self._cut()

    def _recover(self, refused: int | None) -> None:
        self.state.recover(refused)
        self.retries += 1
        self._cut()

    def _cut(self) -> None:
        """Drops a sequence's tokens that its constraint has rolled back. The caches follow after the step."""
        self.num_cuts += 1
        self.pending_forced.clear()
        self.healing_text = b""
        del self.tokens[self._prompt_length + len(self.state.tokens) :]
        del self._unsettled[len(self.tokens) - self.num_settled :]


def _check_logits(sample: Sample) -> None:
    if sample.token == BAD_LOGITS:
        raise EngineError("The model gave logits that are not finite. Try another --dtype.")
