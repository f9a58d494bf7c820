"""The runner on the fused kernels. A row's result is the same, bit for bit, in any batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from formwork.engine.cpu.arena import Arena
from formwork.engine.cpu.library import Batch, Library, Workspace
from formwork.engine.cpu.weights import check_sizes, pack_model
from formwork.engine.models.architecture import max_context
from formwork.engine.models.batch import pack
from formwork.engine.models.memory import host_block_count
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Masks, RunnerInfo, Segment

STEP_TOKENS = 256
"""A row costs no less in a larger pass, and running streams would wait longer."""
PRECISIONS = {8: "int8", 16: "16-bit", 32: "float32"}


class FusedRunner:
    """It copies what it needs, and holds no reference to the model."""

    def __init__(self, model: PreTrainedModel, options: EngineOptions, library: Library) -> None:
        check_sizes(model, library)
        self._library = library
        self._arena = Arena()
        self._model = pack_model(model, library, self._arena)
        embeddings = model.get_input_embeddings().weight
        self._embeddings = self._arena.copy(embeddings, embeddings.dtype)
        context = max_context(model.config)
        threads = min(torch.get_num_threads(), library.max_threads)
        step_tokens = options.step_tokens or STEP_TOKENS
        self.info = RunnerInfo(
            description=f"fused layers on cpu, {PRECISIONS[library.weight_bits]} weights, threads: {threads}",
            vocab_size=self._model.vocab_size,
            max_context=context,
            block_size=library.lanes,
            block_count=self._allocate_cache(options, context),
            step_tokens=step_tokens,
            max_logit_rows=step_tokens,
        )
        self._residual = self._arena.empty(step_tokens, self._model.width)
        self._logits = self._arena.empty(step_tokens, self._model.vocab_size)
        self._workspace = self._allocate_workspace(threads)

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        self._check_bounds(segments)
        batch = pack(segments, self.info.block_size)
        rows = len(batch.tokens)
        row_segments = np.repeat(np.arange(len(segments), dtype=np.int32), np.diff(batch.row_starts))
        self._residual[:rows] = self._embeddings.index_select(0, torch.from_numpy(batch.tokens))
        hidden = torch.empty(len(batch.logit_rows), self._model.width)
        addresses = Batch(
            positions=batch.positions.ctypes.data,
            row_segments=row_segments.ctypes.data,
            block_tables=batch.block_tables.ctypes.data,
            logit_rows=batch.logit_rows.ctypes.data,
            rows=rows,
            logit_count=len(hidden),
            table_width=batch.block_tables.shape[1],
        )
        self._library.forward(self._model, self._workspace, addresses, hidden.data_ptr())
        return hidden

    def logits(self, hidden: Tensor, masks: Masks | None) -> Tensor:
        rows = len(hidden)
        if rows > self.info.max_logit_rows:
            raise ValueError(f"{rows} logit rows are more than the limit of {self.info.max_logit_rows}")
        hidden = hidden.contiguous()
        bits = np.ascontiguousarray(masks.bits if masks else [[0]], np.int32)
        mask_rows = np.array(masks.rows if masks else [-1] * rows, np.int32)
        self._library.head(
            self._model,
            self._workspace,
            hidden.data_ptr(),
            rows,
            bits.ctypes.data,
            bits.shape[1],
            mask_rows.ctypes.data,
            self._logits.data_ptr(),
        )
        return self._logits[:rows]

    def _check_bounds(self, segments: Sequence[Segment]) -> None:
        """The kernels trust their input, so a caller's mistake would corrupt memory."""
        info = self.info
        if sum(len(segment.tokens) for segment in segments) > info.step_tokens:
            raise ValueError(f"a pass may hold at most {info.step_tokens} tokens")
        for tokens, start, blocks, *_ in segments:
            if start + len(tokens) > info.max_context or max(blocks) >= info.block_count:
                raise ValueError("a segment reaches past the context or the KV cache")

    def _allocate_cache(self, options: EngineOptions, context: int) -> int:
        model, block_size = self._model, self._library.lanes
        dtype = torch.float32 if self._library.weight_bits == 32 else torch.float16
        token_bytes = model.layer_count * model.kv_heads * 2 * model.head_dim * dtype.itemsize
        model.block_count = host_block_count(options, block_size, token_bytes, context)
        shape = (model.kv_heads, model.block_count, 2, block_size, model.head_dim)
        for index in range(model.layer_count):
            model.layers[index].cache = self._arena.empty(*shape, dtype=dtype).data_ptr()
        return model.block_count

    def _allocate_workspace(self, threads: int) -> Workspace:
        model, library, rows = self._model, self._library, self.info.step_tokens
        mixed_width, gated_width = model.layers[0].output.inputs, model.layers[0].down.inputs
        widest = max(model.width, mixed_width, gated_width)
        thread_scores = library.tile_rows * (self.info.max_context // library.lanes + 2) * library.lanes

        def allocate(*shape: int) -> int:
            return self._arena.empty(*shape).data_ptr()

        return Workspace(
            residual=self._residual.data_ptr(),
            qkv=allocate(rows, model.heads + 2 * model.kv_heads, model.head_dim),
            mixed=allocate(rows, mixed_width),
            gated=allocate(rows, gated_width),
            rotations=allocate(rows, model.head_dim),
            input_values=allocate(rows, widest),
            input_scales=allocate(rows, widest // library.panel),
            all_rows=self._arena.copy(torch.arange(rows), torch.int32).data_ptr(),
            tiles=allocate(2 * rows * model.heads, 2),
            scores=allocate(threads, thread_scores),
            thread_scores=thread_scores,
            threads=threads,
        )
