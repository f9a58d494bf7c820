"""GPTQ, as AutoGPTQ and GPTQModel store it."""

from typing import Any

from torch import Tensor

from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.methods.layout import in_group_order, span, unpack
from formwork.engine.weights.methods.method import check_keys
from formwork.engine.weights.quantized import IntegerMatrix, Matrix

ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}
"""What to add to the stored zero points in each GPTQ format. Version 1 stores them less one."""
KEYS = {
    *(
        "checkpoint_format",
        "format",
        "method",
        "pack_dtype",
        "dynamic",
        "desc_act",
        "act_group_aware",
        "meta",
    ),
    # How the weights were calibrated.
    *("damp_percent", "damp_auto_increment", "static_groups", "true_sequential", "mse", "tokenizer"),
    *("model_name_or_path", "model_file_base_name", "model_seqlen", "pad_token_id", "cache_block_outputs"),
    "module_name_preceding_first_block",
    # The choice of kernels.
    *("backend", "use_exllama", "disable_exllama", "exllama_config", "use_cuda_fp16", "max_input_length"),
    "pack_impl",
}


class Gptq:
    stacks_transposed = False

    def __init__(self, config: dict[str, Any]) -> None:
        stated = config.get("checkpoint_format") or config.get("format") or "gptq"
        layout = "marlin" if config.get("is_marlin_format") else stated
        if layout not in ZERO_OFFSETS:
            raise Unreadable(f"it is GPTQ in the {layout} layout, and only gptq and gptq_v2 are read")
        check_keys(config, KEYS)
        self.parts = {"qweight": "values", "scales": "scales", "qzeros": "zeros", "g_idx": "groups"}
        self._zero_offset, self._group_size = ZERO_OFFSETS[layout], config.get("group_size", -1)

    def decode(self, parts: dict[str, Tensor]) -> Matrix:
        scales, zeros = parts["scales"].T.float().contiguous(), parts["zeros"]
        # Modules may differ in their bits, so the shapes are believed and not the config.
        bits = zeros.shape[1] * zeros.itemsize * 8 // len(scales)
        values = unpack(parts["values"].T, bits)
        zeros = (unpack(zeros, bits).T.short().contiguous() + self._zero_offset) % 2**bits
        group_size = span(values.shape[1], scales.shape[1], [self._group_size])
        return in_group_order(IntegerMatrix(values, scales, zeros, group_size, bits), parts.get("groups"))
