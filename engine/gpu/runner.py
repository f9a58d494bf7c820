"""The runner for CUDA: transformers' layers around the Triton attention, replayed from graphs."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from formwork.engine.gpu.attention import BLOCK_SIZE, PagedAttention, tile_tokens
from formwork.engine.gpu.graphs import Pass, Recorder, token_buckets
from formwork.engine.gpu.layout import PassBuffers
from formwork.engine.gpu.memory import spare_device_bytes
from formwork.engine.gpu.support import running_on
from formwork.engine.models.attention import PagedCache
from formwork.engine.models.batch import pack
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.memory import block_count, spare_host_bytes
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Masks, RunnerInfo, Segment

logger = logging.getLogger(__name__)

STEP_TOKENS = 2048
LOGIT_ROWS = 512


class TritonRunner:
    """Under Triton's interpreter it also runs on the CPU, with the same buckets and buffers."""

    def __init__(self, decoder: PagedDecoder, options: EngineOptions) -> None:
        self._decoder = decoder
        step_tokens = options.step_tokens or STEP_TOKENS
        logit_rows = min(step_tokens, max(LOGIT_ROWS, options.max_running))
        with running_on(decoder.device):
            self._buffers = _allocate_buffers(decoder, step_tokens, options.max_running)
            blocks = self._count_blocks(options, step_tokens, logit_rows)
            self._attention = PagedAttention(decoder.layers, self._buffers, blocks, decoder.dtype)
            self._graphs = self._capture(token_buckets(step_tokens))
        self._buckets = sorted(self._graphs)
        launch = f"{len(self._graphs)} graphs" if self._graphs else "no graphs"
        precision = str(decoder.dtype).removeprefix("torch.")
        self.info = RunnerInfo(
            description=f"Triton attention on {decoder.device} with {launch}, {precision} weights",
            vocab_size=decoder.vocab_size,
            max_context=decoder.max_context,
            block_size=BLOCK_SIZE,
            block_count=blocks,
            step_tokens=step_tokens,
            max_logit_rows=logit_rows,
            batches_in_flight=2,
        )

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        batch = pack(segments, BLOCK_SIZE)
        tokens = len(batch.tokens)
        if self._graphs:
            tokens = self._buckets[bisect_left(self._buckets, tokens)]
        with running_on(self._decoder.device):
            # All of this is queued on one stream, so the next pass's inputs can't overtake this one.
            self._buffers.load(batch, tokens)
            hidden = self._graphs[tokens]() if self._graphs else self._run(tokens, self._attention)
            return hidden.index_select(0, self._buffers.logit_rows[: len(batch.logit_rows)])

    def logits(self, hidden: Tensor, masks: Masks | None) -> Tensor:
        with running_on(self._decoder.device):
            return self._decoder.logits(hidden) if len(hidden) else hidden.new_empty(0, self.info.vocab_size)

    def _run(self, tokens: int, attention: PagedAttention) -> Tensor:
        """Nothing here may depend on the pass but through the buffers: a graph would freeze it."""
        buffers = self._buffers
        return self._decoder.hidden(
            buffers.tokens[:tokens].long(), buffers.positions[:tokens].long(), attention
        )

    def _count_blocks(self, options: EngineOptions, step_tokens: int, logit_rows: int) -> int:
        decoder = self._decoder
        if decoder.device.type == "cuda":
            self._buffers.clear(step_tokens)
            uncached = PagedAttention(decoder.layers, self._buffers, 1, decoder.dtype)
            largest_pass = partial(self._run, step_tokens, uncached)
            spare = spare_device_bytes(decoder.device, logit_rows * decoder.vocab_size, largest_pass)
        else:
            spare = spare_host_bytes()
        token_bytes = PagedCache.token_bytes(decoder.layers, decoder.dtype)
        return block_count(options, BLOCK_SIZE, token_bytes, spare, decoder.max_context)

    def _capture(self, buckets: list[int]) -> dict[int, Pass]:
        recorder = Recorder(self._decoder.device)
        graphs = {}
        try:
            for tokens in reversed(buckets):  # The smaller ones then fit in the memory of the largest.
                self._buffers.clear(tokens)
                graphs[tokens] = recorder.capture(partial(self._run, tokens, self._attention))
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            logger.warning("Steps will be slower: the model can't be captured in a CUDA graph (%s)", reason)
            return {}
        return graphs


def _allocate_buffers(decoder: PagedDecoder, step_tokens: int, max_running: int) -> PassBuffers:
    device = decoder.device
    cores = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
    # Each tile is a program for every KV head, and a core needs several programs to hide their reads.
    full_load = -(-4 * cores // min(layer.kv_heads for layer in decoder.layers))
    table_entries = (max_running + 1) * (decoder.max_context // BLOCK_SIZE + 2)
    return PassBuffers(device, step_tokens, table_entries, tile_tokens(decoder.layers), full_load)
