"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from typing import Any

from transformers import PreTrainedModel

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.layers.attention import attention, projections, rope
from formwork.engine.cpu.layers.decoder import Decoder, Part, Sublayer
from formwork.engine.cpu.layers.feed_forward import mixture, mlp


def pack(model: PreTrainedModel, builder: Builder) -> Decoder:
    body = model.model
    layers = [
        (
            Sublayer(_attention(builder, layer.self_attn, body.rotary_emb), layer.input_layernorm.weight),
            Sublayer(_mixture(builder, layer.mlp), layer.post_attention_layernorm.weight),
        )
        for layer in body.layers
    ]
    return Decoder(layers, body.norm.weight, model.config.rms_norm_eps)


def _attention(builder: Builder, module: Any, rotary: Any) -> Part:
    maps = projections(builder, module)
    return attention(builder, module, maps, rope=rope(builder, rotary), sinks=module.sinks)


def _mixture(builder: Builder, module: Any) -> Part:
    stack = module.experts
    experts = [
        mlp(
            builder,
            "clamped_swiglu",
            gate=builder.expert(stack.gate_up_proj, index, slice(0, None, 2), stack.gate_up_proj_bias),
            up=builder.expert(stack.gate_up_proj, index, slice(1, None, 2), stack.gate_up_proj_bias),
            down=builder.expert(stack.down_proj, index, biases=stack.down_proj_bias),
            swiglu_alpha=stack.alpha,
            swiglu_limit=stack.limit,
        )
        for index in range(stack.num_experts)
    ]
    return mixture(builder, module.router, experts, module.router.top_k)
