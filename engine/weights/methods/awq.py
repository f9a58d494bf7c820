"""Reads AWQ checkpoints, in AutoAWQ's GEMM layout."""

from typing import Any

from torch import Tensor

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.methods.layout import span, unpack
from formwork.engine.weights.methods.method import check_keys
from formwork.engine.weights.quantized import IntegerMatrix

BITS = 4
KEYS = {
    *("version", "format", "checkpoint_format", "zero_point", "pack_dtype", "meta", "desc_act"),
    # transformers' choice of kernels.
    *("backend", "do_fuse", "fuse_max_seq_len", "modules_to_fuse", "exllama_config"),
}


class Awq:
    stacks_transposed = False

    def __init__(self, config: dict[str, Any]) -> None:
        layout = str(config.get("version") or config.get("format") or "gemm").lower()
        if (bits := config.get("bits", BITS)) != BITS or layout != "gemm":
            raise Unreadable(f"it is {bits}-bit AWQ in the {layout} layout, and only 4-bit gemm is read")
        check_keys(config, KEYS)
        self.parts = {"qweight": "values", "scales": "scales", "qzeros": "zeros"}
        self._group_size = config.get("group_size", -1)

    def decode(self, parts: dict[str, Tensor]) -> IntegerMatrix:
        values, scales = _by_output(parts["values"]), parts["scales"].T.float().contiguous()
        group_size = span(values.shape[1], scales.shape[1], [self._group_size])
        return IntegerMatrix(values, scales, _by_output(parts["zeros"]).short(), group_size, BITS)


def _by_output(words: Tensor) -> Tensor:
    """Unpacks AWQ's words to [outputs, inputs]. A word holds eight outputs: the even, then the odd."""
    return (
        unpack(words, BITS).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).reshape(-1, len(words)).contiguous()
    )
