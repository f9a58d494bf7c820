"""Nemotron H: each layer is one of Mamba2, attention without RoPE, an ungated MLP, and experts."""

from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.layers.attention import attention, projections
from formwork.engine.cpu.layers.decoder import Decoder, Part, Sublayer
from formwork.engine.cpu.layers.feed_forward import mixture, mlp
from formwork.engine.cpu.layers.recurrent import mamba2
from formwork.engine.errors import NotFusable


def pack(model: PreTrainedModel, builder: Builder) -> Decoder:
    config, body = model.config, model.model
    layers = [[Sublayer(_part(builder, layer), layer.norm.weight)] for layer in body.layers]
    return Decoder(layers, body.norm_f.weight, config.layer_norm_epsilon)


def _part(builder: Builder, layer: Any) -> Part:
    module = layer.mixer
    if layer.block_type == "linear_attention":
        return mamba2(builder, module)
    if layer.block_type == "full_attention":
        return attention(builder, module, projections(builder, module))
    return _mixture(builder, module, layer.config) if hasattr(module, "experts") else _mlp(builder, module)


def _mlp(builder: Builder, module: Any) -> Part:
    activation = module.config.mlp_hidden_act
    return mlp(builder, activation, builder.linear(module.up_proj), None, builder.linear(module.down_proj))


def _mixture(builder: Builder, module: Any, config: PreTrainedConfig) -> Part:
    if config.moe_latent_size is not None or config.topk_group < config.n_group:
        raise NotFusable("the model's experts are chosen in groups, or work in a latent space")
    stack, router = module.experts, module.gate
    experts = [
        mlp(
            builder,
            config.mlp_hidden_act,
            gate=builder.expert(stack.up_proj, index),
            up=None,
            down=builder.expert(stack.down_proj, index),
        )
        for index in range(stack.num_experts)
    ]
    return mixture(
        builder,
        router,
        experts,
        router.top_k,
        shared=_mlp(builder, module.shared_experts),
        sigmoid=True,
        scales=router.routed_scaling_factor,
        choice_bias=router.e_score_correction_bias,
        renormalize=router.norm_topk_prob,
    )
