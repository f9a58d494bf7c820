"""Converts the description of a model's layers to a plan for the CPU kernels' C structs."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from formwork.engine.cpu.caches import FLOAT_BYTES
from formwork.engine.cpu.packed.readers import GRAIN, Precision
from formwork.engine.cpu.plan import Linear, Node, PagedCache, Plan, Table
from formwork.engine.errors import NotFusable
from formwork.engine.families import describe
from formwork.engine.families.spec import parts
from formwork.engine.models.architecture import max_context, sliding_window

if TYPE_CHECKING:
    from transformers import PreTrainedModel

ACTIVATIONS = {
    "silu": "SILU",
    "gelu": "GELU_TANH",
    "squared_relu": "SQUARED_RELU",
    "clamped": "CLAMPED_SWIGLU",
}
LINE_FLOATS = 16


class _Part(NamedTuple):
    kind: int
    struct: Node
    stateful: bool = False
    """Whether this sublayer writes to the KV cache or to recurrent state."""


def lower(model: "PreTrainedModel", kernels: Any) -> Plan:
    """Builds the CPU kernels' plan of a model. Raises `NotFusable` for a layer or size that they lack."""
    return _Lowering(model, kernels).plan()


def _node(struct: str, **fields: Any) -> Node:
    """Describes one C struct of a model. A tensor field is copied as floats, and None is a null pointer."""
    given = {name: value for name, value in fields.items() if value is not None}
    return Node(
        struct, {name: _floats(each) if isinstance(each, Tensor) else each for name, each in given.items()}
    )


def _floats(tensor: Tensor) -> np.ndarray:
    return torch.empty(tensor.shape).copy_(tensor).numpy()


class _Lowering:
    def __init__(self, model: "PreTrainedModel", kernels: Any) -> None:
        self._model, self._decoder, self._kernels = model, describe(model), kernels
        self._names = {id(weight): name for name, weight in model.named_parameters()}
        self._max_context = max_context(model.config)
        self._panel: int = kernels.panel_outputs()
        self._row_floats = 0
        self._ropes: dict[str | None, Node] = {}
        """The RoPE struct for each type of layer, shared so that a token's angles are computed once."""
        self._last_caches: dict[int | None, PagedCache] = {}
        """The latest layer's KV cache for each window length, for later layers that share it."""

    def plan(self) -> Plan:
        model, inputs = self._model_node(), self._decoder.layer_inputs
        embeddings = self._model.get_input_embeddings().weight
        is_tied = embeddings is self._model.lm_head.weight
        return Plan(
            model,
            self._row_floats,
            None if is_tied else Table(self._names[id(embeddings)], model.fields["embedding_scale"]),
            inputs and Table(self._names[id(inputs.table.weight)], inputs.table_scale, inputs.image_token),
        )

    def _model_node(self) -> Node:
        decoder, head = self._decoder, self._model.lm_head
        sublayers: list[Node] = []
        last_stateful = 0
        for index, layer in enumerate(decoder.layers):
            for sublayer in layer:
                part = self._part(sublayer.part)
                if part.stateful:
                    last_stateful = len(sublayers)
                struct = _node(
                    "Sublayer",
                    part=part.struct,
                    kind=part.kind,
                    input_norm=self._gains(sublayer.input_norm),
                    output_norm=self._gains(sublayer.output_norm),
                    update_scale=sublayer.update_scale,
                    residual_scale=float(sublayer.residual_scale),
                    ends_layer=index if sublayer is layer[-1] else -1,
                )
                sublayers.append(struct)
        self._reserve(self._rotation_size)
        return _node(
            "Model",
            sublayers=sublayers,
            sublayer_count=len(sublayers),
            last_stateful=last_stateful,
            ropes=list(self._ropes.values()),
            rope_count=len(self._ropes),
            rotation_size=self._rotation_size,
            layer_inputs=decoder.layer_inputs and self._layer_inputs(decoder.layer_inputs),
            final_norm=decoder.final_norm.weight,
            head=self._linear(head.weight, None, parts.ALL, head.bias, "int8"),
            width=len(decoder.final_norm.weight),
            epsilon=decoder.final_norm.epsilon,
            embedding_scale=decoder.table_scale * decoder.embedding_scale,
            logit_scale=decoder.logit_scale,
            logit_cap=decoder.logit_cap,
        )

    def _part(self, part: parts.Part) -> _Part:
        kernels = self._kernels
        match part:
            case parts.Attention():
                return _Part(kernels.ATTENTION, self._attention(part), stateful=part.key is not None)
            case parts.ShortConvolution():
                return _Part(kernels.SHORT_CONVOLUTION, self._short_convolution(part), stateful=True)
            case parts.Recurrence():
                return _Part(kernels.RECURRENCE, self._recurrence(part), stateful=True)
            case parts.Mlp():
                return _Part(kernels.MLP, self._dense_mlp(part))
            case parts.LayerInputGate():
                return _Part(kernels.MLP, self._layer_input_gate(part))
            case parts.Moe():
                return _Part(kernels.MOE, self._moe(part))
            case parts.Opaque():
                raise NotFusable(part.reason)

    def _attention(self, part: parts.Attention) -> Node:
        kernels, module, dim = self._kernels, part.module, part.module.head_dim
        if dim % self._panel or dim > kernels.max_head_dim:
            raise NotFusable(
                f"the model's head size is not a multiple of {self._panel} up to {kernels.max_head_dim}"
            )
        if part.softcap:
            raise NotFusable("they can't cap attention's scores")
        heads = part.output.module.in_features // dim
        kv_heads = heads // module.num_key_value_groups
        window = sliding_window(module.config, module.layer_idx)
        reach = min(window or self._max_context, self._max_context)
        if part.key:
            # A key and a value, each with its scale.
            token_bytes = kv_heads * 2 * (dim * kernels.cache_number_bytes + FLOAT_BYTES)
            pool = reach if reach < self._max_context else None
            self._last_caches[window] = PagedCache(pool, token_bytes)
        growth, period = part.scale_growth or (None, None)
        return _node(
            "Attention",
            **self._linears(query=part.query, key=part.key, value=part.value, output=part.output),
            **dict(zip(("query_norm", "key_norm", "value_norm"), map(self._gains, part.norms), strict=False)),
            sinks=part.sinks,
            rope=part.rope and self._rope(part.rope),
            cache=self._last_caches[window],
            heads=heads,
            kv_heads=kv_heads,
            head_dim=dim,
            window=reach,
            sliding=window is not None,
            gated=part.gated,
            scale=module.scaling,
            scale_growth=growth,
            scale_period=period,
        )

    def _rope(self, rope: parts.Rope) -> Node:
        if rope.layer_type not in self._ropes:
            self._ropes[rope.layer_type] = _node(
                "Rope",
                frequencies=rope.frequencies,
                count=len(rope.frequencies),
                offset=self._rotation_size,
                scale=rope.scale,
            )
        return self._ropes[rope.layer_type]

    @property
    def _rotation_size(self) -> int:
        return sum(2 * rope.fields["count"] for rope in self._ropes.values())

    def _short_convolution(self, part: parts.ShortConvolution) -> Node:
        channels, _, taps = part.convolution.weight.shape
        return _node(
            "ShortConvolution",
            **self._linears(key=part.key, gate=part.gate, value=part.value, output=part.output),
            convolution=self._convolution(part.convolution),
            cache=PagedCache(taps, channels * FLOAT_BYTES),
        )

    def _recurrence(self, part: parts.Recurrence) -> Node:
        kernels = self._kernels
        part.check_activation()
        if part.key_dim % kernels.lanes or part.value_dim % self._panel:
            raise NotFusable(
                f"the model's recurrent states are not multiples of {kernels.lanes} by {self._panel}"
            )
        (channels, _, taps), heads = part.convolution.weight.shape, part.value_heads
        return _node(
            "Recurrence",
            **self._linears(input=part.inputs, gate=part.gate),
            **self._linears("16-bit", time_step=part.time_step, strength=part.strength),
            **self._linears(output=part.output),
            **dict(zip(("queries_at", "keys_at", "values_at"), part.starts, strict=True)),
            rule=kernels.DELTA_RULE if part.strength else kernels.MAMBA2,
            convolution=self._convolution(part.convolution),
            decay_rates=part.decay_rates,
            time_step_bias=part.step_bias,
            min_time_step=part.step_limits[0],
            max_time_step=part.step_limits[1],
            skip=torch.zeros(heads) if part.skip is None else part.skip,
            norm=self._gains(part.norm),
            norm_size=part.norm_group,
            key_heads=part.key_heads,
            value_heads=heads,
            key_dim=part.key_dim,
            value_dim=part.value_dim,
            slot_size=heads * part.key_dim * part.value_dim + (taps - 1) * channels,
            step_size=math.ceil((channels + 2 * heads) / LINE_FLOATS) * LINE_FLOATS,
        )

    def _convolution(self, module: nn.Conv1d) -> Node:
        channels, _, taps = module.weight.shape
        bias = torch.zeros(channels) if module.bias is None else module.bias
        weights = module.weight[:, 0].T
        return _node("Convolution", weights=weights, bias=bias, taps=taps, channels=channels)

    def _mlp(self, activation: parts.Activation, **fields: Any) -> Node:
        kind = getattr(self._kernels, ACTIVATIONS[activation.kind])
        return _node(
            "Mlp", activation=kind, swiglu_alpha=activation.alpha, swiglu_limit=activation.limit, **fields
        )

    def _dense_mlp(self, part: parts.Mlp) -> Node:
        return self._mlp(part.activation, **self._linears(gate=part.gate, up=part.up, down=part.down))

    def _layer_input_gate(self, part: parts.LayerInputGate) -> Node:
        linears = self._linears(gate=part.gate, down=part.down)
        start = part.layer * part.gate.module.out_features
        return self._mlp(part.activation, **linears, reads_layer_input=True, layer_input_at=start)

    def _layer_inputs(self, inputs: parts.LayerInputs) -> Node:
        return _node(
            "LayerInputs",
            **self._linears(projection=inputs.projection),
            norm=self._gains(inputs.norm),
            size=len(inputs.norm.weight),
            projection_scale=inputs.projection_scale,
            scale=inputs.scale,
        )

    def _moe(self, part: parts.Moe) -> Node:
        router, count = part.router, len(part.experts.down_proj)
        experts = [self._expert(part, index) for index in range(count)]
        self._reserve(router.top_k * max(part.experts.down_proj.shape[1:]))
        scales = torch.ones(count) if router.expert_scales is None else router.expert_scales
        norm_fields = ("router_norm", "input_norm", "output_norm", "shared_output_norm")
        return _node(
            "Moe",
            **self._linears("16-bit", router=router.scores, shared_gate=part.shared_gate),
            **dict(zip(norm_fields, map(self._gains, part.norms or ()), strict=False)),
            experts=experts,
            shared=part.shared and self._dense_mlp(part.shared),
            count=count,
            top_k=router.top_k,
            sigmoid=router.sigmoid,
            renormalize=router.renormalize,
            scales=scales * router.scale,
            choice_bias=torch.zeros(count) if router.choice_bias is None else router.choice_bias,
        )

    def _expert(self, part: parts.Moe, index: int) -> Node:
        module = part.experts

        def linear(name: str, rows: slice = parts.ALL) -> Linear:
            biases = getattr(module, f"{name}_bias") if module.has_bias else None
            return self._linear(getattr(module, name), index, rows, None if biases is None else biases[index])

        if not module.has_gate:
            return self._mlp(part.activation, gate=linear("up_proj"), down=linear("down_proj"))
        half = module.gate_up_proj.shape[2 if module.is_transposed else 1] // 2
        halves = slice(0, half), slice(half, None)
        rows = halves if module.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
        gate, up = (linear("gate_up_proj", each) for each in rows)
        return self._mlp(part.activation, gate=gate, up=up, down=linear("down_proj"))

    def _linears(self, least: Precision = "int4", **fields: parts.Projection | None) -> dict[str, Linear]:
        """Describes each given projection as a C `Linear`, to be quantized no lower than `least`."""
        return {name: self._projection(each, least) for name, each in fields.items() if each}

    def _projection(self, projection: parts.Projection, least: Precision) -> Linear:
        module, rows = projection.module, projection.rows
        outputs = len(range(module.weight.shape[0])[rows])
        self._reserve(max(module.weight.shape[1], outputs + -outputs % self._panel))
        return self._linear(module.weight, None, rows, getattr(module, "bias", None), least)

    def _linear(
        self, weight: Any, expert: int | None, rows: slice, bias: Tensor | None, least: Precision = "int4"
    ) -> Linear:
        if weight.shape[-2 if getattr(weight, "transposed", False) else -1] % GRAIN:
            raise NotFusable(f"the model's layer widths are not all multiples of {GRAIN}")
        return Linear(
            self._names[id(weight)], expert, rows, None if bias is None else _floats(bias[rows]), least
        )

    def _reserve(self, row_floats: int) -> None:
        self._row_floats = max(self._row_floats, row_floats)

    def _gains(self, norm: parts.Norm | None) -> Tensor | None:
        if norm and norm.epsilon != self._decoder.final_norm.epsilon:
            raise NotFusable("the model's norms differ in their epsilon")
        return norm.weight if norm else None
