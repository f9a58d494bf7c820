"""Loads transformers' model on the device with its matrices packed."""

import logging
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from formwork.engine.errors import ModelRefused, summary
from formwork.engine.gpu.packed.matrix import STEP, Format, PackedMatrix
from formwork.engine.gpu.packed.packing import join_all, pack
from formwork.engine.gpu.packed.products import dequantize, multiply
from formwork.engine.gpu.packed.scaled import multiply_fp8
from formwork.engine.gpu.packed.weight import PackedWeight
from formwork.engine.weights.checkpoint import Checkpoint
from formwork.engine.weights.methods.method import decoding_on
from formwork.engine.weights.modules import whole_model
from formwork.engine.weights.quantized import Matrix, dense
from formwork.engine.weights.skeleton import holds_experts

logger = logging.getLogger(__name__)

_NEVER_ROUNDED = re.compile(r"\.(router|gate|shared_expert_gate|in_proj_[ab])\.")
"""Matches the weights that are never quantized: routers and recurrent gates, small and sensitive."""
_PROBE_TOKENS = (4, 32, 64, 128)
"""The batch sizes at which a quantized matrix's product is checked: one for each size of tile."""
_PROBE_TOLERANCE = 0.02
_ROUNDED_PROBE_TOLERANCE = 0.25
"""The error allowed in a matrix after `--quantize`.

Four bits move it by about 0.08, and wrong weights by 1.4.
"""
_FP8_PROBE_TOLERANCE = 0.06
"""The error allowed in a product on the FP8 tensor cores, whose rounding moves it by about 0.03."""


def packed_model(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, precision: str | None
) -> PreTrainedModel:
    """Loads a model on the GPU with packed matrices. Unquantized weights are rounded to `precision`."""
    packer = _Packer(checkpoint, device, dtype, precision)
    model = whole_model(checkpoint, device, dtype, packer.load)
    if packer.dequantized:
        logger.warning(
            "%d quantized weights, such as %s, are dequantized to %s: no GPU kernel reads their format",
            len(packer.dequantized),
            packer.dequantized[0],
            str(dtype).removeprefix("torch."),
        )
    if any(isinstance(weight, PackedWeight) and weight.ndim == 3 for weight in model.parameters()):
        model.set_experts_implementation("eager")  # Only that takes experts one at a time.
    return model


class _Packer:
    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, precision: str | None
    ) -> None:
        self._checkpoint, self._device, self._dtype, self._precision = checkpoint, device, dtype, precision
        self._checked: set[Format] = set()
        self._fp8_works: dict[int, bool] = {}
        """Whether FP8 matrix products work on this GPU, by how many weight rows share a scale."""
        self.dequantized: list[str] = []

    def load(self, name: str, module: Any, empty: Tensor) -> Tensor | None:
        """Loads one weight in packed form, or returns None to have it loaded unpacked."""
        is_stack = empty.ndim == 3 and holds_experts(module)
        if not is_stack and not (empty.ndim == 2 and isinstance(module, nn.Linear | nn.Embedding)):
            return None
        precision = None if _NEVER_ROUNDED.search(name) else self._precision
        if precision and (isinstance(module, nn.Embedding) or name.startswith("lm_head.")):
            precision = "int8"
        experts = range(len(empty)) if is_stack else [None]
        with decoding_on(self._device):
            matrix = join_all(self._pack(self._checkpoint.matrix(name, each), precision) for each in experts)
        if matrix is not None:
            return PackedWeight(matrix, empty, is_stack and module.is_transposed)
        if not isinstance(self._checkpoint.matrix(name, experts[0]), Tensor):
            self.dequantized.append(name)
        return None

    def _pack(self, source: Matrix, precision: str | None) -> PackedMatrix | None:
        matrix = pack(source, self._device, self._dtype, precision)
        if matrix is not None and matrix.format not in self._checked:
            self._check(matrix, source, _ROUNDED_PROBE_TOLERANCE if precision else _PROBE_TOLERANCE)
            self._checked.add(matrix.format)
        if matrix is not None and (scales := matrix.fp8_scales):
            if scales.height not in self._fp8_works:
                self._fp8_works[scales.height] = self._check_fp8(matrix[:STEP])
            if not self._fp8_works[scales.height]:
                return replace(matrix, fp8_scales=None)
        return matrix

    def _check(self, matrix: PackedMatrix, source: Matrix, tolerance: float) -> None:
        """Checks that a packed matrix's products agree with its source weights.

        The start-up check can't: its reference uses the same kernels.
        """
        matrix, weights = replace(matrix[:STEP], fp8_scales=None), dense(source[:STEP]).float().cpu()
        results = [(dequantize(matrix, self._dtype), weights)]
        for states in (self._probe(tokens, matrix) for tokens in _PROBE_TOKENS):
            results.append((multiply(states, matrix), states.float().cpu() @ weights.T))
        if not all(_is_close(found, expected, tolerance) for found, expected in results):
            raise ModelRefused(
                f"The kernels for {matrix.format} weights give wrong results on {self._device}. "
                "--no-fused, without --quantize, serves the weights dequantized."
            )

    def _check_fp8(self, matrix: PackedMatrix) -> bool:
        """Whether this build of torch multiplies an FP8 matrix correctly on this card's tensor cores."""
        states = self._probe(STEP - 1, matrix)
        expected = multiply(states, replace(matrix, fp8_scales=None))
        try:
            if _is_close(multiply_fp8(states, matrix), expected, _FP8_PROBE_TOLERANCE):
                return True
            failure = "its results are wrong"
        except (RuntimeError, ValueError) as cause:
            failure = f"it failed ({summary(cause)})"
        logger.warning("Prompts will be slower: torch's FP8 product is not used, as %s", failure)
        return False

    def _probe(self, tokens: int, matrix: PackedMatrix) -> Tensor:
        states = torch.randn(tokens, matrix.inputs, generator=torch.Generator().manual_seed(0))
        return states.to(self._device, self._dtype)


def _is_close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    found, expected = found.float().cpu(), expected.float().cpu()
    return bool((found - expected).norm() <= tolerance * expected.norm())
