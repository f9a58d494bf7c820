"""Runs the recurrent layers for a batch in plain torch, reading and saving states as `StatePlan` says.

A segment's *run* is the tokens that it replays from its ring, and then its own. Runs are cut into chunks
that end where a state is saved, and chunks of a like length are scanned together.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from formwork.engine.cache.specs import RecurrentSpec, StatePlan
from formwork.engine.models.batch import Batch, Indexes
from formwork.engine.models.device import on_device
from formwork.engine.models.layers import RecurrentLayer
from formwork.engine.models.scan import ScanInputs, scan_chunk

CHUNK_TOKENS = 64
_LAST = -1
"""The index of the recurrent cache's all-zero state slot, and of the input row that pads a chunk."""


class RecurrentCache:
    """The state slots and input rings of one recurrent layer."""

    def __init__(
        self, layer: RecurrentLayer, spec: RecurrentSpec, dtype: torch.dtype, device: torch.device
    ) -> None:
        empty = partial(torch.empty, dtype=dtype, device=device)
        window, channels = layer.convolution.weight.shape
        slots = spec.slot_count + 1
        self.states = empty(slots, layer.heads, layer.key_dim, layer.value_dim, dtype=torch.float32)
        self.tails = empty(slots, window - 1, channels)
        """The last inputs of a recurrent layer's convolution, for each state slot."""
        self.rings = empty(spec.ring_count * spec.ring_tokens, channels + layer.gates)
        self.states[_LAST] = self.tails[_LAST] = 0


class _Run(NamedTuple):
    plan: StatePlan
    start: int
    rows: Indexes
    """Each token's row among a recurrent layer's inputs: replayed tokens come first, then new ones."""


class _Step(NamedTuple):
    """One step of a batched recurrent scan: a chunk of tokens from each of several sequences."""

    runs: Tensor
    rows: Tensor
    """The input rows of one step of a batched recurrent scan, of shape (sequences, tokens), padded.

    There may be no tokens, where a state is only copied.
    """
    saved: Tensor
    """For each recurrent state that a scan step saves, which of the step's sequences it belongs to."""
    slots: Tensor


class RecurrentPass:
    """The indexes that all recurrent layers share for one batch, and the operations that use them.

    Each layer calls `convolve`, then `scan`.
    """

    def __init__(
        self, caches: Mapping[RecurrentLayer, RecurrentCache], ring_tokens: int, batch: Batch
    ) -> None:
        self._caches = caches
        self._runs = runs = _find_runs(batch)
        self._new_rows = len(batch.tokens)
        layer, cache = next(iter(caches.items()))
        self._device = cache.states.device
        upload = partial(on_device, device=self._device)

        def in_ring(run: _Run, start: int, end: int) -> Indexes:
            return run.plan.ring * ring_tokens + np.arange(start, end, dtype=np.int32) % ring_tokens

        self._sources = upload([_LAST if run.plan.source is None else run.plan.source for run in runs])
        self._replayed = upload(np.hstack([in_ring(run, run.plan.position, run.start) for run in runs]))
        kept_rows, kept_places = [], []
        for run in runs:
            first = max(run.plan.keep_from, run.start)
            kept_rows.append(run.rows[first - run.plan.position :])
            kept_places.append(in_ring(run, first, first + len(kept_rows[-1])))
        self._kept_rows, self._kept_places = upload(np.hstack(kept_rows)), upload(np.hstack(kept_places))
        self._windows, self._saved_tails = map(upload, _find_windows(runs, layer.convolution.window))
        self._saved_slots = upload([slot for run in runs for _, slot in run.plan.saves])

    def convolve(self, layer: RecurrentLayer, inputs: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a recurrent layer's convolved inputs and gates in fp32, replayed tokens first."""
        cache = self._caches[layer]
        rows = torch.cat([cache.rings[self._replayed], torch.cat([inputs, gates], 1)])
        cache.rings[self._kept_places] = rows[self._kept_rows]
        inputs, gates = rows.tensor_split([layer.convolution.channels], 1)
        inputs = torch.cat([inputs, cache.tails[self._sources].flatten(0, 1)])
        cache.tails[self._saved_slots] = inputs[self._saved_tails]
        return layer.convolution(inputs[self._windows]), gates.float()

    def scan(self, layer: RecurrentLayer, inputs: ScanInputs) -> Tensor:
        """Runs a recurrent layer's scan over its convolved inputs, and returns the new tokens' outputs."""
        cache = self._caches[layer]
        states = cache.states[self._sources]
        padded = [torch.cat([each, torch.zeros_like(each[:1])]) for each in inputs if each is not None]
        outputs = padded[2].new_empty(padded[2].shape)
        for step in self._steps:
            state = states[step.runs]
            if step.rows.shape[1]:
                chunk = ScanInputs(*(each[step.rows] for each in padded))
                outputs[step.rows], state = scan_chunk(state, chunk)
                states[step.runs] = state
            cache.states[step.slots] = state[step.saved]
        return outputs[_LAST - self._new_rows : _LAST]

    @cached_property
    def _steps(self) -> list[_Step]:
        groups = defaultdict(list)
        for index, run in enumerate(self._runs):
            saves = [(tokens - run.plan.position, slot) for tokens, slot in run.plan.saves]
            ends = {*range(CHUNK_TOKENS, len(run.rows), CHUNK_TOKENS), len(run.rows)}
            for turn, (start, end) in enumerate(pairwise([0, *sorted(ends | {end for end, _ in saves})])):
                targets = [slot for tokens, slot in saves if tokens == end]
                groups[turn, (end - start).bit_length()].append((index, run.rows[start:end], targets))
        steps = []
        for _, chunks in sorted(groups.items()):
            runs, rows, slots = zip(*chunks, strict=True)
            padded = np.full((len(rows), max(map(len, rows))), _LAST)
            for line, chunk in zip(padded, rows, strict=True):
                line[: len(chunk)] = chunk
            saved = np.repeat(np.arange(len(slots)), list(map(len, slots)))
            columns = (runs, padded, saved, np.hstack(slots))
            steps.append(_Step._make(on_device(column, self._device) for column in columns))
        return steps


def _find_runs(batch: Batch) -> list[_Run]:
    planned = [(segment, segment.state) for segment in batch.segments if segment.state]
    replayed = np.cumsum([0, *(segment.start - plan.position for segment, plan in planned)])
    new = batch.row_starts + replayed[-1]
    return [
        _Run(plan, segment.start, np.r_[replayed[index] : replayed[index + 1], new[index] : new[index + 1]])
        for index, (segment, plan) in enumerate(planned)
    ]


def _find_windows(runs: list[_Run], window: int) -> tuple[Indexes, Indexes]:
    """Finds the input rows of each token's convolution window, and the last inputs to save with each state.

    The inputs that were saved with the starting states are numbered after the rows.
    """
    count = sum(len(run.rows) for run in runs)
    windows = np.empty((count, window), np.int32)
    tails = []
    for index, run in enumerate(runs):
        history = np.hstack([count + index * (window - 1) + np.arange(window - 1), run.rows])
        windows[run.rows] = np.lib.stride_tricks.sliding_window_view(history, window)
        tails += [history[tokens - run.plan.position :][: window - 1] for tokens, _ in run.plan.saves]
    return windows, np.array(tails, np.int32).reshape(-1, window - 1)
