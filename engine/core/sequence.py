"""One choice of one request, from its prompt to its last token."""

import logging
import secrets
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from time import thread_time

from formwork.engine.cache.blocks import BlockTable
from formwork.engine.core.constraint_state import ConstraintState
from formwork.engine.errors import EngineError
from formwork.engine.events import Logprobs, Origin
from formwork.engine.output.processor import OutputProcessor
from formwork.engine.protocols import BAD_LOGITS, NO_LEGAL_TOKEN, Sample, SampleRow
from formwork.engine.request import Request
from formwork.grammar.errors import GrammarError
from formwork.grammar.protocols import Bitmask
from formwork.grammar.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


def keyed_uniform(seed: int, choice: int, position: int, retry: int) -> float:
    """Randomness with no state, so that drafts, batching and preemption can't change a reply."""
    digest = blake2b(f"{seed} {choice} {position} {retry}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


class Sequence:
    """Tokens are *known*; the first `computed` of them have KV. A step closes the difference.

    Between steps, `tokens` is the prompt and the reply, and `computed < len(tokens)`.
    """

    def __init__(
        self, request: Request, reply: ConstraintState, output: OutputProcessor, vocabulary: Vocabulary
    ) -> None:
        self.request = request
        self.reply = reply
        self.output = output
        self.tokens = list(request.prompt)
        self.computed = 0
        self.table = BlockTable(request.cache_salt)
        self.owed: deque[int] = deque()
        """The rest of a forced run, whose tokens wait for their logprobs."""
        self.tail = b""
        """Text that the grammar fixes after the known and owed tokens."""
        self.retries = 0
        self.opened = False
        self.in_flight = False
        self.done = False
        self.overtime = 0.0
        """Seconds of the host's work on it, less an allowance for each step."""
        self.slow = False
        """It gets no drafts, and `next_mask` is filled ahead of its step."""
        self.next_mask: Bitmask | None = None
        self.error: Exception | None = None
        self._stop_tokens = vocabulary.stop_tokens
        self._seed = secrets.randbits(64) if request.sampling.seed is None else request.sampling.seed
        self._unsettled: list[tuple[Origin, Logprobs | None]] = []

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def committed(self) -> int:
        """How many of `tokens` will never be taken back."""
        return len(self.request.prompt) + self.output.usage.completion_tokens

    @property
    def scores_forced_tokens(self) -> bool:
        return self.request.sampling.logprobs is not None

    def sample_row(self, fixed: int | None) -> SampleRow:
        """How to choose the token that follows the reply as it stands, drafts included."""
        sampling, reply = self.request.sampling, self.reply
        position = len(reply.tokens)
        return SampleRow(
            sampling,
            keyed_uniform(self._seed, self.output.choice, position, self.retries),
            prompt=self.request.prompt if sampling.penalized else (),
            output=list(reply.tokens) if sampling.penalized else (),
            banned=self._stop_tokens if reply.holds_back_stop and not reply.constrained else (),
            fixed=fixed,
        )

    def open(self) -> None:
        """Append what is forced before any choice, so that the prompt's pass computes it too."""
        self.opened = True
        self._coalesce()
        self.settle()
        self.send()

    def take(self, sample: Sample, drafted: bool) -> None:
        """Append a sampled token and the run that it forces, or go back if the grammar refuses."""
        if sample.token == BAD_LOGITS:
            raise EngineError("The model gave logits that are not finite. Try another --dtype.")
        if sample.token == NO_LEGAL_TOKEN:
            self._recover(None)
        elif self.owed:
            if self._append(self.owed.popleft(), "forced", sample.logprobs) and not (self.owed or self.tail):
                self._coalesce()
        elif self.reply.thinking and self.reply.grammar and sample.token in self._stop_tokens:
            # Stopping here would leave no answer, so the model's wish to stop ends the thinking.
            self.owed += self.reply.end_of_thinking()
            self._coalesce()
        elif self._append(sample.token, "drafted" if drafted else "sampled", sample.logprobs):
            self._coalesce()

    def _coalesce(self) -> None:
        """Append whatever is forced from here."""
        self.tail = b""
        while not self.reply.ended:
            if not self.owed and not self.tail:
                run = self.reply.forced_run()
                self.owed += run.tokens
                self.tail = run.tail
            if not self.owed or self.scores_forced_tokens:
                return
            if not self._append(self.owed.popleft(), "forced", None):
                return

    def settle(self) -> None:
        """Hand the output the tokens that can't be taken back. For any thread."""
        reply, output = self.reply, self.output
        first = output.usage.completion_tokens
        for position in range(first, reply.settled):
            thinking = reply.answer_start is None or position < reply.answer_start
            output.add(reply.tokens[position], *self._unsettled[position - first], thinking)
            if output.hit_stop_string:
                break
        del self._unsettled[: output.usage.completion_tokens - first]

    def send(self) -> None:
        """Stream what has settled, and finish if the reply has ended."""
        reply, output = self.reply, self.output
        self.done = output.hit_stop_string or reply.ended
        if self.done:
            stopped = output.hit_stop_string or (reply.stopped and not reply.cut_short)
            output.finish("stop" if stopped else "length")
        else:
            output.flush()

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Whatever goes wrong within is kept in `error`, to fail this sequence alone. For any thread."""
        started = thread_time()
        try:
            yield
        except (EngineError, GrammarError) as error:
            self.error = error
        except Exception as error:
            logger.exception("A sequence failed")
            self.error = EngineError(
                f"Generation failed: {type(error).__name__}. The server's log has the cause."
            )
        finally:
            self.overtime += thread_time() - started

    def fail(self, error: Exception) -> None:
        self.done = True
        self.output.stream.put(error)

    def _append(self, token: int, origin: Origin, logprobs: Logprobs | None) -> bool:
        if not self.reply.accept(token):
            self._recover(token)
            return False
        self.tokens.append(token)
        self._unsettled.append((origin, logprobs))
        return True

    def _recover(self, refused: int | None) -> None:
        """Cut tokens, KV and matcher together. Penalties follow, as they are derived from the tokens."""
        self.reply.recover(refused)
        self.retries += 1
        self.owed.clear()
        self.tail = b""
        del self.tokens[len(self.request.prompt) + len(self.reply.tokens) :]
        del self._unsettled[len(self.tokens) - self.committed :]
        self.computed = min(self.computed, len(self.tokens) - 1)
