"""Qwen2 and Qwen2.5. Their VL models are served as their language models."""

from typing import Any

from formwork.engine.families.spec.family import Family
from formwork.engine.families.spec.gguf import GgufFormat, Metadata, decoder_config
from formwork.engine.families.spec.layers import pre_norm_decoder


def _gguf_config(metadata: Metadata) -> dict[str, Any]:
    return decoder_config(metadata) | {"model_type": "qwen2"}


FAMILY = Family(
    "Qwen2",
    ("qwen2",),
    pre_norm_decoder,
    tensor_parallel={},
    yarn_factor=4,
    # Early converters wrote that key into every file, and llama.cpp doesn't read it for this architecture.
    gguf=dict.fromkeys(("qwen2", "qwen2vl"), GgufFormat(_gguf_config, spare_keys=("use_parallel_residual",))),
    text_only_twins={"qwen2_vl_text": {"model_type": "qwen2"}, "qwen2_5_vl_text": {"model_type": "qwen2"}},
)
