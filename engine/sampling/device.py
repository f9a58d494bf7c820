"""The base of the batched GPU samplers, which upload settings once and read results once a step."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from formwork.engine.events import Logprobs
from formwork.engine.gpu.transfer import MaskBuffer, download, upload
from formwork.engine.models.device import running_on
from formwork.engine.protocols import Masks, Sample, SampleRow
from formwork.engine.request import SamplingParams
from formwork.engine.sampling.adjust import adjust
from formwork.engine.sampling.rows import failure, logit_scale, row_mask
from formwork.grammar.protocols import Bitmask

_LARGEST_UNIFORM = 1 - 2**-24


class Settings(NamedTuple):
    """The columns of a batch's sampling settings, in float32, which holds token ids exactly up to 2**24."""

    mask_row: float
    scale: float
    uniform: float
    top_k: float
    top_p: float
    min_p: float


_MASK_ROW, _UNIFORM = map(Settings._fields.index, ("mask_row", "uniform"))


class DeviceSampler(ABC):
    def __init__(self, device: torch.device, vocab_size: int) -> None:
        self._device = device
        self._vocab_size = vocab_size
        self._masks = MaskBuffer(device, vocab_size)
        self._parameters: deque[dict[int, tuple[SamplingParams, bytes]]] = deque([{}, {}], 2)
        """The last two steps' sampling settings in packed form, cached since half-batches may alternate."""
        self.sampled: Tensor | None = None

    @abstractmethod
    def _choose(self, logits: Tensor, bits: Tensor | None, settings: Tensor, truncates: bool) -> Tensor:
        """Samples a token for each row of logits, as int32, or -1 where no legal logit is finite."""

    def mask_buffer(self, rows: int) -> Bitmask:
        return self._masks.rows(rows)

    def sample(
        self, logits: Tensor, rows: Sequence[SampleRow], masks: Masks | None
    ) -> Callable[[], list[Sample]]:
        if not rows:
            return list
        asking = [index for index, row in enumerate(rows) if row.sampling.logprobs is not None]
        with running_on(self._device):
            wait = download(self._launch(logits, rows, masks, asking))
        return lambda: self._unpack(wait(), rows, masks, asking)

    def _launch(
        self, logits: Tensor, rows: Sequence[SampleRow], masks: Masks | None, asking: list[int]
    ) -> Tensor:
        """Starts sampling a batch.

        Returns the sampled tokens, followed by any logprobs that were asked for.
        """
        bits = self._masks.upload(masks.bits) if masks and max(masks.rows) >= 0 else None
        table = self._settings(rows, masks)
        columns = Settings(*table.T)
        truncated = (columns.scale > 0) & ((columns.top_k > 0) | (columns.top_p < 1) | (columns.min_p > 0))
        settings = upload(table, self._device)

        logits = adjust(logits, rows)
        self.sampled = tokens = self._choose(logits, bits, settings, bool(np.any(truncated)))
        if not asking:
            return tokens
        return torch.cat([tokens, self._logprobs(logits, bits, settings, rows, asking, tokens).flatten()])

    def _settings(self, rows: Sequence[SampleRow], masks: Masks | None) -> NDArray[np.float32]:
        """The batch's sampling settings, with a row for each logit row.

        A row's parameters seldom change from one step to the next, so their columns are kept.
        """
        earlier, kept, parameters = self._parameters[0] | self._parameters[1], {}, []
        for row in rows:
            key = id(row.sampling)
            # The entry holds the object, so that no other can take its id.
            kept[key] = entry = earlier.get(key) or (row.sampling, self._columns(row.sampling))
            parameters.append(entry[1])
        self._parameters.append(kept)
        table = np.frombuffer(bytearray().join(parameters), np.float32).reshape(len(rows), -1)
        table[:, _MASK_ROW] = masks.rows if masks else -1
        table[:, _UNIFORM] = np.minimum([row.uniform for row in rows], _LARGEST_UNIFORM)
        return table

    def _columns(self, sampling: SamplingParams) -> bytes:
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0
        top_p = max(sampling.top_p, 1e-30)  # At zero, not even the best token would be kept.
        return np.array(
            Settings(-1, logit_scale(sampling), 0, top_k, top_p, sampling.min_p), np.float32
        ).tobytes()

    def _logprobs(
        self,
        logits: Tensor,
        bits: Tensor | None,
        settings: Tensor,
        rows: Sequence[SampleRow],
        asking: list[int],
        chosen: Tensor,
    ) -> Tensor:
        """Computes the logprobs that a batch's rows ask for, packed as int32 for `_read_logprobs`."""
        wanted = [(index, -1 if rows[index].fixed is None else rows[index].fixed) for index in asking]
        indexes, fixed = upload(np.array(wanted), self._device).unbind(1)
        # One float32 copy of the rows, and one temporary at a time: `gpu/memory.py` reserves no more.
        scores = logits[indexes].float()
        peak, favourite = scores.max(1, keepdim=True)
        log_all = scores.logsumexp(1, True)
        mask_(scores, bits, settings[indexes, _MASK_ROW])
        blocked = favourite.where(scores.gather(1, favourite) < peak, -1)
        log_legal = scores.logsumexp(1, True)
        tokens = torch.where(fixed >= 0, fixed, chosen[indexes]).clamp(min=0)
        top = scores.topk(min(max(row.sampling.logprobs or 0 for row in rows), self._vocab_size))
        unmasked = [log_legal - log_all, peak - log_all]
        values = torch.cat(
            [scores.gather(1, tokens[:, None]) - log_legal, *unmasked, top.values - log_legal], 1
        )
        return torch.cat([values.view(torch.int32), blocked.int(), top.indices.int()], 1)

    def _unpack(
        self, result: NDArray, rows: Sequence[SampleRow], masks: Masks | None, asking: list[int]
    ) -> list[Sample]:
        tokens = result[: len(rows)]
        chosen = zip(rows, tokens.tolist(), strict=True)
        samples = [Sample(token if row.fixed is None else row.fixed) for row, token in chosen]
        for index, report in zip(asking, result[len(rows) :].reshape(len(asking) or 1, -1), strict=False):
            row = rows[index]
            samples[index].logprobs = _read_logprobs(report, row.sampling.logprobs or 0, row.measures_mask)
        for index in np.flatnonzero(tokens < 0).tolist():
            samples[index] = failure(rows[index], row_mask(masks, index), self._vocab_size)
        return samples


def mask_(logits: Tensor, bits: Tensor | None, mask_rows: Tensor) -> Tensor:
    """Sets the logits of the tokens that the grammar's mask forbids to -inf, in place."""
    if bits is None:
        return logits
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    words = bits[mask_rows.long().clamp(min=0)].bitwise_not_().masked_fill_((mask_rows < 0)[:, None], 0)
    blocked = (words.view(torch.uint8)[:, :, None] >> shifts).bitwise_and_(1).view(torch.bool)
    return logits.masked_fill_(blocked.flatten(1)[:, : logits.shape[1]], -torch.inf)


def _read_logprobs(report: NDArray[np.int32], count: int, measures_mask: bool) -> Logprobs:
    floats = len(report) // 2 + 1
    chosen, kept, favourite, *values = report[:floats].view(np.float32).tolist()
    blocked, *tokens = report[floats:].tolist()
    top = tuple(
        (token, value) for token, value in zip(tokens, values[:count], strict=False) if value > -math.inf
    )
    if not measures_mask or not math.isfinite(kept):
        return Logprobs(chosen, top)
    return Logprobs(chosen, top, min(kept, 0.0), (blocked, favourite) if blocked >= 0 else None)
