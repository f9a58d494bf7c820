"""A simulated GPU that computes nothing, behind the GPU path's real host code.

A pass is packed and laid out as for the kernels, and its settings and masks are readied as for the sampler's.
The device then takes as long as a large model might, without using a core, and each row gets the next token
of its reply. The processor time for looking that up is kept apart.
"""

import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from formwork.engine.sampling.device import DeviceSampler

PASS_SECONDS = 0.006
TOKEN_SECONDS = 25e-6
"""The simulated GPU's time per token. With `PASS_SECONDS`, it is about an 8B model's on an H100."""
STEP_TOKENS = 2048
BLOCK_SIZE = 16
MAX_CONTEXT = 4096


class _Reply:
    def __init__(self, prompt_length: int, tokens: list[int], pieces: list[bytes]) -> None:
        self.prompt_length = prompt_length
        self.tokens = tokens
        self.starts = list(accumulate((len(pieces[token]) for token in tokens), initial=0))
        self.written = [0]
        """The reply's length in bytes after each token that has been fed."""


class NullDevice:
    def __init__(self, pieces: list[bytes], stop_token: int) -> None:
        self.own_seconds = 0.0
        self.busy_seconds = 0.0
        self._pieces = pieces
        self._stop_token = stop_token
        self._token_of = {piece: token for token, piece in enumerate(pieces)}
        self._by_first_token: dict[int, _Reply] = {}
        self._by_first_block: dict[int, _Reply] = {}
        self._free_at = 0.0

    def expect(self, prompt: list[int], reply: list[int]) -> None:
        """Registers the simulated model's reply to a prompt, whose first token must be unique."""
        self._by_first_token[prompt[0]] = _Reply(len(prompt), reply, self._pieces)

    def run(self, segments: Sequence[Any], tokens: Tensor) -> Tensor:
        """Simulates a forward pass, and returns the scripted next token for each row of logits."""
        started, fed, first, chosen = time.thread_time(), tokens.tolist(), 0, []
        for segment in segments:
            if not segment.start:
                self._by_first_block[segment.blocks[0]] = self._by_first_token[fed[first]]
            reply = self._by_first_block[segment.blocks[0]]
            known = segment.start - reply.prompt_length
            del reply.written[max(known, 0) + 1 :]
            for token in fed[first + max(-known, 0) : first + len(segment.tokens)]:
                reply.written.append(reply.written[-1] + len(self._pieces[token]))
            chosen += [self._next(reply, reply.written[known + row + 1]) for row in segment.logit_offsets]
            first += len(segment.tokens)
        seconds = PASS_SECONDS + TOKEN_SECONDS * len(fed)
        self.busy_seconds += seconds
        self._free_at = max(self._free_at, time.perf_counter()) + seconds
        result = torch.tensor(chosen, dtype=torch.int32)
        self.own_seconds += time.thread_time() - started
        return result

    def when_done(self, result: Callable[[], Any]) -> Callable[[], Any]:
        """Wraps `result` so that it blocks until the simulated GPU has finished its queued passes."""
        due = self._free_at

        def wait() -> Any:
            time.sleep(max(due - time.perf_counter(), 0))
            return result()

        return wait

    def _next(self, reply: _Reply, offset: int) -> int:
        index = bisect_right(reply.starts, offset) - 1
        if index == len(reply.tokens):
            return self._stop_token
        # A forced run may have ended inside the token.
        rest = self._pieces[reply.tokens[index]][offset - reply.starts[index] :]
        return self._token_of.get(rest) or self._token_of[rest[:1]]


def null_sampler(device: NullDevice, vocab_size: int) -> Any:
    class NullSampler(DeviceSampler):
        def _choose(self, logits: Tensor, *_: object) -> Tensor:
            return logits

        def sample(self, *batch: Any) -> Callable[[], Any]:
            return device.when_done(super().sample(*batch))

    return NullSampler(torch.device("cpu"), vocab_size)
