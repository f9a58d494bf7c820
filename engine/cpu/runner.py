"""The model runner on the fused CPU kernels. A row's result is bit for bit the same in any batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from formwork.engine.cpu.batch import Batch, max_steps
from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.library import Struct, address, ffi
from formwork.engine.cpu.packed.readers import GRAIN
from formwork.engine.cpu.plan import Plan, Table
from formwork.engine.errors import NotFusable
from formwork.engine.models.architecture import max_context
from formwork.engine.models.memory import HOST_STEP_TOKENS, host_cache_sizes
from formwork.engine.models.routing import Pin
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Masks, RunnerInfo, Segment
from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.quantized import dequantize

ROW_BUFFERS = "update query key value gate mixed rotations expert_outputs choices chosen_rows assignments"


class _Table:
    """An embedding table that stays in the checkpoint's file, so only rows in use take memory."""

    def __init__(self, table: Table, checkpoint: Checkpoint, target: Tensor) -> None:
        self._matrix = checkpoint.matrix(table.weight)
        self._scale, self._image_token = table.scale, table.image_token
        width = self._matrix.shape[1]
        self._target = target[: len(target) // width * width].view(-1, width)

    def look_up(self, batch: Batch) -> None:
        tokens = torch.tensor(batch.tokens)
        for image in batch.images:
            tokens[image.rows] = self._image_token
        torch.mul(dequantize(self._matrix, tokens), self._scale, out=self._target[: len(tokens)])


class FusedRunner:
    def __init__(self, plan: Plan, builder: Builder, checkpoint: Checkpoint, options: EngineOptions) -> None:
        self._builder, kernels = builder, builder.kernels
        self._model = builder.model(plan, checkpoint)
        context, row_floats = max_context(checkpoint.config), max(plan.row_floats, self._model.max_rank)

        threads = min(torch.get_num_threads(), kernels.max_threads)
        rows, block_size = options.step_tokens or HOST_STEP_TOKENS, kernels.lanes
        sizes = host_cache_sizes(builder.caches.costs(), options, block_size, rows, context)
        builder.caches.allocate(sizes)
        self._model.ring_tokens = sizes.recurrent.ring_tokens if sizes.recurrent else 0
        self.info = RunnerInfo(
            description=f"fused layers on cpu, {builder.packer.description} weights, threads: {threads}",
            vocab_size=self._model.head.matrix.outputs,
            max_context=context,
            block_size=block_size,
            step_tokens=rows,
            max_logit_rows=rows,
            **sizes._asdict(),
        )
        self._residual = builder.arena.empty(rows, self._model.width)
        self._logits = builder.arena.empty(rows, self.info.vocab_size)
        layer_inputs = builder.arena.empty(rows * row_floats)
        self._workspace = self._allocate_workspace(layer_inputs, threads)

        self._tied = plan.embeddings is None
        tables = (plan.embeddings, self._residual.view(-1)), (plan.layer_inputs, layer_inputs)
        self._tables = [_Table(table, checkpoint, target) for table, target in tables if table]

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        batch = Batch(segments, self.info, self._builder.adapter_count, self._tied)
        for table in self._tables:
            table.look_up(batch)
        for image in batch.images:
            self._residual[image.rows] = image.embeddings
        hidden = torch.empty(batch.struct.with_logits.count, self._model.width)
        self._builder.kernels.forward(self._model, self._workspace, batch.struct, address(hidden))
        return hidden

    def logits(self, hidden: Tensor, masks: Masks | None) -> Tensor:
        rows = len(hidden)
        if rows > self.info.max_logit_rows:
            raise ValueError(f"{rows} logit rows are more than the limit of {self.info.max_logit_rows}")
        hidden = hidden.contiguous()
        bits = np.ascontiguousarray(masks.bits if masks else [[0]], np.int32)
        self._builder.kernels.head(
            self._model,
            self._workspace,
            address(hidden),
            rows,
            ffi.from_buffer("uint32_t[]", bits),
            bits.shape[1],
            list(masks.rows) if masks else [-1] * rows,
            address(self._logits),
        )
        return self._logits[:rows]

    @contextmanager
    def pinned(self, pins: Sequence[Pin]) -> Iterator[None]:
        """Forces each MoE layer's choice of experts for all rows of one pass, for the start-up check."""
        sublayers, kind = self._model.sublayers[0 : self._model.sublayer_count], self._builder.kernels.MOE
        moes = [ffi.cast("Moe *", each.part) for each in sublayers if each.kind == kind]
        try:
            for moe, pin in zip(moes, pins, strict=True):
                if pin.experts.shape[1] != moe.top_k:
                    raise NotFusable("they give a token another number of experts than the model does")
                moe.pinned_experts, moe.pinned_weights = address(pin.experts), address(pin.weights)
            yield
        finally:
            for moe in moes:
                moe.pinned_experts = moe.pinned_weights = ffi.NULL

    def _allocate_workspace(self, layer_inputs: Tensor, threads: int) -> Struct:
        """Allocates the kernels' scratch buffers, all of the largest size. Unused pages cost nothing."""
        builder, arena = self._builder, self._builder.arena
        floats = len(layer_inputs)

        def buffers(count: int) -> list[Any]:
            return [address(arena.empty(floats)) for _ in range(count)]

        names = ROW_BUFFERS.split()
        return builder.new(
            "Workspace",
            **dict(zip(names, buffers(len(names)), strict=True)),
            encoded=buffers(builder.kernels.MAX_PRODUCTS),
            low_rank=buffers(builder.kernels.MAX_PRODUCTS),
            residual=address(self._residual),
            layer_inputs=address(layer_inputs),
            steps=address(arena.empty(max_steps(self.info), builder.caches.step_size)),
            assignment_count=builder.array("int32_t", [0]),
            counting=address(arena.copy(torch.arange(floats // GRAIN), torch.int32)),
            threads=threads,
        )
