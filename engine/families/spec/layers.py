"""Describes the attention, MLP and decoder modules that many of transformers' models have in common."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

from formwork.engine.families.spec.parts import (
    Activation,
    Attention,
    Decoder,
    Mlp,
    Moe,
    Norm,
    Part,
    Projection,
    Recurrence,
    Rope,
    Router,
    Sublayer,
)


def split(module: Any, *sizes: int) -> list[Projection]:
    """Splits a linear module's outputs into consecutive projections of the given sizes."""
    return [Projection(module, slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]


def attention(module: Any, rope: Rope | None, output: str = "o_proj", **fields: Any) -> Attention:
    """Describes an attention layer that has a module for each projection.

    `fields` are further ones of `Attention`.
    """
    linears = getattr(module, "k_proj", None), getattr(module, "v_proj", None)
    key, value = (linear and Projection(linear) for linear in linears)
    query, result = Projection(module.q_proj), Projection(getattr(module, output))
    return Attention(module, query, key, value, result, rope, **fields)


def gated_mlp(module: Any, activation: str) -> Mlp:
    gate, up, down = map(Projection, (module.gate_proj, module.up_proj, module.down_proj))
    return Mlp(gate, up, down, Activation(activation))


def joined_mlp(gate_up: Any, down: Any, activation: str) -> Mlp:
    """Describes a gated MLP whose gate and up projections are joined in one module."""
    gate, up = split(gate_up, down.in_features, down.in_features)
    return Mlp(gate, up, Projection(down), Activation(activation))


def mlp_or_moe(module: Any, activation: str) -> Mlp | Moe:
    """Describes a feed-forward module: a gated MLP, or an MoE block with a softmax router."""
    if not hasattr(module, "experts"):
        return gated_mlp(module, activation)
    router = Router(Projection(module.gate), module.gate.top_k, getattr(module.gate, "norm_topk_prob", True))
    return Moe(router, module.experts, Activation(activation))


def mamba2(module: Any) -> Recurrence:
    """Describes a Mamba2 module as a `Recurrence`.

    Its x, B and C are the values, the keys and the queries.
    """
    width = module.intermediate_size
    gate, inputs, time_step = split(module.in_proj, width, module.conv_dim, module.num_heads)
    return Recurrence(
        module,
        gate,
        inputs,
        time_step,
        strength=None,
        output=Projection(module.out_proj),
        convolution=module.conv1d,
        activation=module.activation,
        key_heads=module.n_groups,
        value_heads=module.num_heads,
        key_dim=module.ssm_state_size,
        value_dim=module.head_dim,
        starts=(width + module.n_groups * module.ssm_state_size, width, 0),
        decay_rates=module.A_log.float().exp(),
        step_bias=module.dt_bias.float(),
        step_limits=module.time_step_limit,
        skip=module.D.float(),
        norm=Norm.of(module.norm),
        norm_group=module.norm.group_size,
    )


def pre_norm_decoder(
    body: Any,
    mixer: Callable[[Any], Part] | None = None,
    feed_forward: Callable[[Any], Part] | None = None,
    offset: float = 0,
    update_scale: float = 1.0,
) -> Decoder:
    """Describes a standard pre-norm decoder. `offset` is added to its norms' weights.

    `mixer` and `feed_forward` read a layer's two parts. By default those are attention and `mlp_or_moe`.
    """
    mixer = mixer or (lambda layer: attention(layer.self_attn, Rope(body.rotary_emb)))
    feed_forward = feed_forward or (lambda layer: mlp_or_moe(layer.mlp, body.config.hidden_act))
    layers = [
        (
            Sublayer(mixer(layer), Norm.of(layer.input_layernorm, offset), None, update_scale),
            Sublayer(
                feed_forward(layer), Norm.of(layer.post_attention_layernorm, offset), None, update_scale
            ),
        )
        for layer in body.layers
    ]
    return Decoder(layers, Norm.of(body.norm, offset))


def sandwich_decoder(
    body: Any,
    mixer: Callable[[Any], Part],
    feed_forward: Callable[[Any], Part] | None = None,
    offset: float = 0,
) -> Decoder:
    """Describes a Gemma-like decoder: a norm on both sides of each sublayer, and scaled embeddings."""
    feed_forward = feed_forward or (lambda layer: gated_mlp(layer.mlp, body.config.hidden_activation))

    def sublayer(part: Part, before: Any, after: Any) -> Sublayer:
        return Sublayer(part, Norm.of(before, offset), Norm.of(after, offset))

    layers = [
        (
            sublayer(mixer(layer), layer.input_layernorm, layer.post_attention_layernorm),
            sublayer(feed_forward(layer), layer.pre_feedforward_layernorm, layer.post_feedforward_layernorm),
        )
        for layer in body.layers
    ]
    return Decoder(
        layers,
        Norm.of(body.norm, offset),
        table_scale=body.embed_tokens.scalar_embed_scale,
        logit_cap=body.config.final_logit_softcapping,
    )
