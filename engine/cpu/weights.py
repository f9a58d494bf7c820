"""Which models the kernels can run, and their weights in the kernels' form."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from formwork.engine.cpu.arena import Arena
from formwork.engine.cpu.library import Layer, Library, Model, NotFusable
from formwork.engine.cpu.matrix import GRAIN, pack_matrix
from formwork.engine.models.architecture import max_context, sliding_window

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite", "granitemoehybrid")


def check_family(model: PreTrainedModel) -> None:
    config = model.config
    if config.model_type not in FAMILIES or not type(model).__module__.startswith("transformers.models."):
        raise NotFusable(f"{type(model).__name__} is not one of transformers' {', '.join(FAMILIES)} models")
    if config.hidden_act != "silu":
        raise NotFusable(f"the model's activation is {config.hidden_act}, not silu")
    if getattr(config, "num_local_experts", 0):
        raise NotFusable("the model is a mixture of experts")
    if model.model.rotary_emb is None:
        raise NotFusable("the model has no rotary positions")


def check_sizes(model: PreTrainedModel, library: Library) -> None:
    head_dim = model.model.layers[0].self_attn.head_dim
    if head_dim % library.panel or head_dim > library.max_head_dim:
        raise NotFusable(
            f"the model's head size is not a multiple of {library.panel} up to {library.max_head_dim}"
        )
    if any(module.in_features % GRAIN for module in model.modules() if isinstance(module, nn.Linear)):
        raise NotFusable(f"the model's layer widths are not all multiples of {GRAIN}")


def pack_model(model: PreTrainedModel, library: Library, arena: Arena) -> Model:
    """Everything but the KV cache."""
    config, body = model.config, model.model
    attention = body.layers[0].self_attn
    layers = [
        _pack_layer(layer, sliding_window(config, index) or max_context(config), library, arena)
        for index, layer in enumerate(body.layers)
    ]
    return Model(
        layers=(Layer * len(layers))(*layers),
        head=pack_matrix(
            model.lm_head.weight, None, library, arena, 1 / getattr(config, "logits_scaling", 1)
        ),
        final_norm=arena.copy(body.norm.weight).data_ptr(),
        frequencies=arena.copy(body.rotary_emb.inv_freq).data_ptr(),
        layer_count=len(layers),
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=attention.head_dim,
        vocab_size=model.lm_head.out_features,
        epsilon=config.rms_norm_eps,
        embedding_scale=getattr(config, "embedding_multiplier", 1),
        rotation_scale=body.rotary_emb.attention_scaling,
        score_scale=attention.scaling,
    )


def _pack_layer(layer: Any, window: int, library: Library, arena: Arena) -> Layer:
    def norm(module: Any) -> int | None:
        return None if module is None else arena.copy(module.weight).data_ptr()

    def in_turn(gate_and_up: Tensor) -> Tensor:
        """A panel holds a vector of gates, and then the values that they gate."""
        return gate_and_up.unflatten(0, (2, -1, library.lanes)).transpose(0, 1).flatten(0, 2)

    attention = layer.self_attn
    if shared := getattr(layer, "shared_mlp", None):
        gate_up, down = _joined(shared.input_linear), shared.output_linear
    else:
        gate_up, down = _joined(layer.mlp.gate_proj, layer.mlp.up_proj), layer.mlp.down_proj
    weight, bias = gate_up
    residual = getattr(layer, "residual_multiplier", 1.0)
    return Layer(
        qkv=pack_matrix(*_joined(attention.q_proj, attention.k_proj, attention.v_proj), library, arena),
        output=pack_matrix(*_joined(attention.o_proj), library, arena, residual),
        gate_up=pack_matrix(in_turn(weight), None if bias is None else in_turn(bias), library, arena),
        down=pack_matrix(*_joined(down), library, arena, residual),
        attention_norm=norm(layer.input_layernorm),
        mlp_norm=norm(layer.post_attention_layernorm),
        query_norm=norm(getattr(attention, "q_norm", None)),
        key_norm=norm(getattr(attention, "k_norm", None)),
        window=window,
        rotates=getattr(attention, "use_rope", True),
    )


def _joined(*maps: nn.Linear) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of one map that gives all their outputs."""
    bias = None if maps[0].bias is None else torch.cat([linear.bias for linear in maps])
    return torch.cat([linear.weight for linear in maps]), bias
