"""Builds a model's fused GPU layers from its description, on the weights of transformers' modules."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from formwork.engine.errors import NotFusable
from formwork.engine.families.spec import parts
from formwork.engine.gpu.fused.activation import Activation
from formwork.engine.gpu.fused.attention import Attention, Rope
from formwork.engine.gpu.fused.body import FusedBody, Part, PassInputs, Sublayer
from formwork.engine.gpu.fused.feed_forward import Mlp, Moe, MoeBesideMlp
from formwork.engine.gpu.fused.linear import Linear, joined
from formwork.engine.gpu.fused.norm import Norm
from formwork.engine.gpu.fused.recurrent import Recurrent
from formwork.engine.gpu.fused.router import Router
from formwork.engine.models.layers import AttentionLayer, ScanRule


def lower(decoder: parts.Decoder, embed: nn.Module, attention: Iterator[AttentionLayer]) -> FusedBody:
    """Builds the fused GPU layers for a described decoder, or raises `NotFusable`.

    `attention` gives its attention layers in the order in which they run. The model's mixers must have their
    stand-ins, and its experts be fused.
    """
    layers = [[_sublayer(sublayer, attention) for sublayer in layer] for layer in decoder.layers]
    inputs = _layer_inputs(decoder.layer_inputs) if decoder.layer_inputs else None
    return FusedBody(embed, layers, Norm(*decoder.final_norm), decoder.embedding_scale, inputs)


def _sublayer(sublayer: parts.Sublayer, attention: Iterator[AttentionLayer]) -> Sublayer:
    input_norm, output_norm = (Norm(*norm) if norm else None for norm in sublayer[1:3])
    part: Part
    match source := sublayer.part:
        case parts.Attention():
            part = _attention(source, next(attention))
        case parts.Recurrence():
            part = _recurrence(source)
        case parts.ShortConvolution():
            part = lambda states, _: source.module(states[None])[0]  # noqa: E731
        case parts.Mlp():
            part = _mlp(source)
        case parts.LayerInputGate():
            part = _layer_input_gate(source)
        case parts.Moe(norms=None):
            shared, gate = source.shared, source.shared_gate
            moe = _router(source.router), _experts(source)
            part = Moe(*moe, _mlp(shared) if shared else None, _product(gate) if gate else None)
        case parts.Moe():
            assert source.norms and source.shared and input_norm
            branches = _router(source.router), _experts(source), _mlp(source.shared)
            part = MoeBesideMlp(*branches, input_norm, *(Norm(*norm) for norm in source.norms))
            input_norm = None
        case parts.Opaque():
            part = lambda states, _: source.module(states)  # noqa: E731
    return Sublayer(part, input_norm, output_norm, sublayer.update_scale, float(sublayer.residual_scale))


def _product(*projections: parts.Projection | None) -> Linear:
    """Builds one matrix product that gives several projections' outputs side by side."""
    modules = []
    for module, run in groupby(filter(None, projections), lambda projection: projection.module):
        outputs = range(module.weight.shape[0])
        if [row for projection in run for row in outputs[projection.rows]] != list(outputs):
            raise NotFusable("they take the outputs of a module only whole and in order")
        modules.append(module)
    return joined(*modules)


def _attention(part: parts.Attention, layer: AttentionLayer) -> Part:
    """Builds a fused GPU attention sublayer. Its attention sinks and soft cap come from `layer`."""
    return Attention(
        layer,
        _product(part.query, part.key, part.value),
        _product(part.output),
        Rope(*part.rope) if part.rope else None,
        [Norm(*norm) for norm in part.norms],
        part.gated,
        part.scale_growth,
    )


def _recurrence(part: parts.Recurrence) -> Part:
    part.check_activation()
    rule = ScanRule(
        part.module.forward.layer,
        delta=part.strength is not None,
        key_heads=part.key_heads,
        starts=part.starts,
        decay_rates=part.decay_rates,
        step_bias=part.step_bias,
        step_limits=part.step_limits,
        skip=part.skip,
    )
    project = _product(part.gate, part.inputs, part.time_step, part.strength)
    return Recurrent(project, rule, Norm(*part.norm), part.norm_group, _product(part.output))


def _activation(activation: parts.Activation) -> Activation:
    return Activation(activation.kind, activation.alpha, activation.limit)


def _mlp(part: parts.Mlp) -> Mlp:
    activation = _activation(part.activation)
    return Mlp(_product(part.gate, part.up), activation.gated if part.up else activation, _product(part.down))


def _layer_input_gate(part: parts.LayerInputGate) -> Part:
    gate, activation, down = _product(part.gate), _activation(part.activation), _product(part.down)

    def run(states: Tensor, inputs: PassInputs) -> Tensor:
        assert inputs.layer_inputs is not None
        return down(activation(gate(states), inputs.layer_inputs[:, part.layer]))

    return run


def _layer_inputs(part: parts.LayerInputs) -> Callable[[Tensor, Tensor], Tensor]:
    project, norm, size = _product(part.projection), Norm(*part.norm), len(part.norm.weight)

    def run(tokens: Tensor, embeddings: Tensor) -> Tensor:
        projected = norm((project(embeddings) * part.projection_scale).view(-1, size))
        return ((projected + part.table(tokens).view(-1, size)) * part.scale).view(len(tokens), -1, size)

    return run


def _experts(part: parts.Moe) -> Any:
    module, activation = part.experts, _activation(part.activation)
    gated = partial(activation.gated, interleaved=not module.is_concatenated)
    module.forward.activate = gated if module.has_gate else activation
    return module


def _router(part: parts.Router) -> Router:
    return Router(
        _scores(part),
        part.top_k,
        part.renormalize,
        part.sigmoid,
        part.choice_bias,
        part.scale,
        part.expert_scales,
    )


def _scores(part: parts.Router) -> Linear:
    """Returns only the linear part of a router's module, which gives the experts' scores."""
    module = part.scores.module
    if hasattr(module, "low_rank_update") and not isinstance(module, nn.Linear):
        raise NotFusable("they can't apply an adapter to the model's routers")
    if part.float32:
        weight = module.weight.to(torch.float32)
        return lambda states: linear(states.to(torch.float32), weight)
    bias = getattr(module, "bias", None)
    return module if isinstance(module, nn.Linear) else lambda states: linear(states, module.weight, bias)
