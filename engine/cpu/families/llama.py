"""Llama, and the models that differ from it in a few settings: Mistral, Mixtral, Qwen2, Qwen3 and SmolLM3."""

from typing import Any

from transformers import PreTrainedModel

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.layers.attention import attention, projections, rope
from formwork.engine.cpu.layers.decoder import Decoder, Part, Sublayer
from formwork.engine.cpu.layers.feed_forward import gated_experts, gated_mlp, mixture


def pack(model: PreTrainedModel, builder: Builder) -> Decoder:
    config, body = model.config, model.model
    layers = [
        (
            Sublayer(_attention(builder, layer.self_attn, body.rotary_emb), layer.input_layernorm.weight),
            Sublayer(
                _feed_forward(builder, layer.mlp, config.hidden_act), layer.post_attention_layernorm.weight
            ),
        )
        for layer in body.layers
    ]
    return Decoder(layers, body.norm.weight, config.rms_norm_eps)


def _attention(builder: Builder, module: Any, rotary: Any) -> Part:
    fields = {}
    if getattr(module, "use_rope", True):
        fields["rope"] = rope(builder, rotary)
    if hasattr(module, "q_norm"):
        fields |= {"query_norm": module.q_norm.weight, "key_norm": module.k_norm.weight}
    if module.config.model_type == "ministral3":
        settings = module.config.rope_parameters
        fields["scale_growth"] = settings["llama_4_scaling_beta"]
        fields["scale_period"] = settings["original_max_position_embeddings"]
    return attention(builder, module, projections(builder, module), **fields)


def _feed_forward(builder: Builder, module: Any, activation: str) -> Part:
    if not hasattr(module, "experts"):
        return gated_mlp(builder, activation, module)
    router, experts = module.gate, gated_experts(builder, activation, module.experts)
    return mixture(
        builder, router, experts, router.top_k, renormalize=getattr(router, "norm_topk_prob", True)
    )
