"""The runner for CUDA: the decoder's layers around the Triton attention, replayed from graphs."""

import logging
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from formwork.engine.errors import first_line
from formwork.engine.gpu.attention import BLOCK_SIZE, TritonAttention, tile_tokens
from formwork.engine.gpu.convolution import convolve
from formwork.engine.gpu.graphs import Pass, Recorder, token_buckets
from formwork.engine.gpu.layout import PassBuffers, Tiling
from formwork.engine.gpu.libraries.attention import Library, LibraryAttention, has_long_prompt
from formwork.engine.gpu.packed.weight import describe_weights
from formwork.engine.gpu.recurrence import TritonRecurrence
from formwork.engine.models.attention import TorchAttention, looks_ahead
from formwork.engine.models.batch import BlockTables, pack
from formwork.engine.models.caches import Caches, cache_costs
from formwork.engine.models.context import ForwardContext
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.device import running_on
from formwork.engine.models.images import image_rows
from formwork.engine.models.memory import SizeCaches, host_cache_sizes
from formwork.engine.models.parity import lone_segment
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Masks, RunnerInfo, Segment

logger = logging.getLogger(__name__)

STEP_TOKENS = 2048
LOGIT_ROWS = 512


class TritonRunner:
    """The model runner for CUDA, which replays Triton kernels from graphs.

    Under Triton's interpreter it also runs on the CPU.

    A pass runs without a graph where it holds an image's tokens, or a long prompt for the attention
    `library`, or the model has recurrent layers that are not fused.
    """

    def __init__(
        self,
        decoder: PagedDecoder,
        options: EngineOptions,
        size_caches: SizeCaches = host_cache_sizes,
        capture: bool = True,
        library: Library | None = None,
    ) -> None:
        self._decoder, self._library = decoder, library
        self._tables = BlockTables()
        self._has_adapters = bool(options.lora)
        layers, step_tokens = decoder.layers, options.step_tokens or STEP_TOKENS
        with running_on(decoder.device):
            self._buffers = _allocate_buffers(decoder, step_tokens, options.max_running)
            costs = cache_costs(layers, decoder.dtype, options.fp8_kv)
            sizes = size_caches(costs, options, BLOCK_SIZE, step_tokens, decoder.max_context)
            self._caches = Caches(layers, sizes, BLOCK_SIZE, decoder.dtype, decoder.device, options.fp8_kv)
            self._attention = TritonAttention(layers, self._caches.kv, self._buffers)
            spec = sizes.recurrent if decoder.fused else None
            self._scan = TritonRecurrence(self._caches.recurrent, spec) if spec else None
            self._buckets = token_buckets(step_tokens)
            self._graphs = self._capture() if capture and (self._scan or not layers.recurrent) else {}
        launch = (
            f"with {len(self._graphs) or 'no'} graphs" if decoder.device.type == "cuda" else "interpreted"
        )
        path = "fused Triton layers" if decoder.fused else "Triton attention"
        path += f" and {library.name}" if library else ""
        self.info = RunnerInfo(
            description=f"{path} on {decoder.device} {launch}, {describe_weights(decoder.model)} weights",
            vocab_size=decoder.vocab_size,
            max_context=decoder.max_context,
            block_size=BLOCK_SIZE,
            step_tokens=step_tokens,
            max_logit_rows=min(step_tokens, max(LOGIT_ROWS, options.max_running)),
            **sizes._asdict(),
        )
        if capture and not self._graphs and decoder.device.type == "cuda":
            self._compile_kernels()

    def close(self) -> None:
        """Destroys the runner's CUDA graphs. Passes then run without them."""
        self._graphs.clear()

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        return self.forward_after(segments, None)

    def forward_after(self, segments: Sequence[Segment], sampled: Tensor | None) -> Tensor:
        batch, decoder = pack(segments, BLOCK_SIZE, self._tables), self._decoder
        tokens = len(batch.tokens)
        bucket = self._buckets[bisect_left(self._buckets, tokens)]
        with running_on(decoder.device):
            images = image_rows(batch, decoder.device, decoder.dtype)
            library = self._library if self._library and has_long_prompt(batch) else None
            graph = None if images or library else self._graphs.get(bucket)
            # All of this is queued on one stream, so the next pass's inputs can't overtake this one.
            self._buffers.load(batch, sampled)
            if self._scan:
                self._scan.load(batch)
            if graph:
                hidden = graph()
            else:
                context = self._buffered_context(tokens)
                recurrence = None if self._scan else self._caches.recurrence(batch)
                context = replace(context, recurrence=recurrence, images=images)
                if any(map(looks_ahead, segments)):  # The kernels are strictly causal.
                    context = replace(context, attend=TorchAttention(decoder.layers, self._caches.kv, batch))
                elif library:
                    attend = LibraryAttention(
                        library, self._attention, decoder.layers, self._caches.kv, batch
                    )
                    context = replace(context, attend=attend)
                hidden = _run(decoder, self._buffers, tokens, context)
            return hidden.index_select(0, self._buffers.logit_rows[: len(batch.logit_rows)])

    def logits(self, hidden: Tensor, masks: Masks | None) -> Tensor:
        with running_on(self._decoder.device):
            return self._decoder.logits(hidden) if len(hidden) else hidden.new_empty(0, self.info.vocab_size)

    @contextmanager
    def uncaptured(self) -> Iterator[None]:
        """A context in which the runner launches its kernels without CUDA graphs, so that hooks run.

        See `parity.GraphRunner`.
        """
        graphs, self._graphs = self._graphs, {tokens: self._buffered_pass(tokens) for tokens in self._graphs}
        try:
            yield
        finally:
            self._graphs = graphs

    def _buffered_pass(self, tokens: int) -> Pass:
        return partial(_run, self._decoder, self._buffers, tokens, self._buffered_context(tokens))

    def _buffered_context(self, tokens: int) -> ForwardContext:
        """Builds the layers' context for a pass from the fixed input buffers, for CUDA graph capture."""
        return ForwardContext(
            attend=self._attention,
            convolve=partial(convolve, self._caches.convolution_inputs, self._buffers.window_slots[:tokens]),
            scan=self._scan,
            adapters=self._buffers.adapters[:tokens] if self._has_adapters else None,
        )

    def _compile_kernels(self) -> None:
        """Warms up with passes of many sizes, so that no request waits for Triton to compile a kernel."""
        info = self.info
        blocks = min([info.block_count, *(spec.block_count for spec in info.windows)])
        most = min(info.step_tokens, info.max_context, blocks * BLOCK_SIZE)
        for tokens in {min(1 << power, most) for power in range(most.bit_length() + 1)}:
            self.forward([lone_segment(info, [0] * tokens)])

    def _capture(self) -> dict[int, Pass]:
        recorder = Recorder(self._decoder.device)
        graphs, reason = {}, None
        for tokens in reversed(self._buckets):  # The smaller ones then fit in the memory of the largest.
            self._buffers.clear()
            run = self._buffered_pass(tokens)
            try:
                graphs[tokens] = recorder.capture(run)
            except RuntimeError as error:
                reason = first_line(error)
        if reason:
            missing = f"{len(self._buckets) - len(graphs)} of {len(self._buckets)} sizes of pass"
            logger.warning("Steps will be slower: %s can't be captured in a CUDA graph (%s)", missing, reason)
        return graphs


def _run(decoder: PagedDecoder, buffers: PassBuffers, tokens: int, context: ForwardContext) -> Tensor:
    return decoder.hidden(buffers.tokens[:tokens].long(), buffers.rope_positions[:tokens].long(), context)


def _allocate_buffers(decoder: PagedDecoder, step_tokens: int, max_running: int) -> PassBuffers:
    device, attention = decoder.device, decoder.layers.attention
    cores = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
    # Each tile is a program for every KV head, and a core needs several programs to hide their reads.
    tiling = Tiling(tile_tokens(attention), -(-4 * cores // min(layer.kv_heads for layer in attention)))
    max_blocks = (max_running + 1) * (decoder.max_context // BLOCK_SIZE + 2)
    return PassBuffers(decoder.layers, device, step_tokens, max_blocks, tiling)
