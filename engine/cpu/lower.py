"""Lowers a family's description of a model to the structs of `model.h`, and packs its weights on the way."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.caches import FLOAT_BYTES
from formwork.engine.cpu.library import Struct, ffi
from formwork.engine.cpu.packed.readers import Precision
from formwork.engine.errors import NotFusable
from formwork.engine.families.spec import parts
from formwork.engine.models.architecture import sliding_window

ACTIVATIONS = {
    "silu": "SILU",
    "gelu": "GELU_TANH",
    "squared_relu": "SQUARED_RELU",
    "clamped": "CLAMPED_SWIGLU",
}
LINE_FLOATS = 16


class _Part(NamedTuple):
    kind: int
    struct: Struct
    stateful: bool = False
    """Whether it writes to a cache."""


def lower(decoder: parts.Decoder, head: nn.Module, builder: Builder) -> Struct:
    """The `Model` struct. Raises `NotFusable` for a part or a size that the kernels lack."""
    return _Lowering(decoder, builder).model(head)


class _Lowering:
    def __init__(self, decoder: parts.Decoder, builder: Builder) -> None:
        self._decoder, self._builder, self._kernels = decoder, builder, builder.kernels
        self._ropes: dict[str | None, Struct] = {}
        """Layers of one type share theirs, so that a row's angles are found once."""
        self._last_caches: dict[int | None, Struct] = {}
        """The latest KV cache of each length of window."""

    def model(self, head: nn.Module) -> Struct:
        builder, decoder = self._builder, self._decoder
        sublayers: list[Struct] = []
        last_stateful = 0
        for index, layer in enumerate(decoder.layers):
            for sublayer in layer:
                part = self._part(sublayer.part)
                if part.stateful:
                    last_stateful = len(sublayers)
                struct = builder.new(
                    "Sublayer",
                    part=part.struct,
                    kind=part.kind,
                    input_norm=self._gains(sublayer.input_norm),
                    output_norm=self._gains(sublayer.output_norm),
                    update_scale=sublayer.update_scale,
                    residual_scale=float(sublayer.residual_scale),
                    ends_layer=index if sublayer is layer[-1] else -1,
                )
                sublayers.append(struct[0])
        builder.reserve(self._rotation_size)
        return builder.new(
            "Model",
            sublayers=builder.array("Sublayer", sublayers),
            sublayer_count=len(sublayers),
            last_stateful=last_stateful,
            ropes=builder.array("Rope *", list(self._ropes.values())),
            rope_count=len(self._ropes),
            rotation_size=self._rotation_size,
            layer_inputs=decoder.layer_inputs and self._layer_inputs(decoder.layer_inputs),
            final_norm=decoder.final_norm.weight,
            head=builder.head(head),
            width=len(decoder.final_norm.weight),
            max_rank=builder.max_rank,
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
                return _Part(kernels.MIXTURE, self._moe(part))
            case parts.Opaque():
                raise NotFusable(part.reason)

    def _attention(self, part: parts.Attention) -> Struct:
        builder, kernels, module, dim = self._builder, self._kernels, part.module, part.module.head_dim
        if dim % builder.panel or dim > kernels.max_head_dim:
            raise NotFusable(
                f"the model's head size is not a multiple of {builder.panel} up to {kernels.max_head_dim}"
            )
        if part.softcap:
            raise NotFusable("they can't cap attention's scores")
        heads = part.output.module.in_features // dim
        kv_heads = heads // module.num_key_value_groups
        window = sliding_window(module.config, module.layer_idx)
        reach = min(window or builder.max_context, builder.max_context)
        if part.key:
            # A key and a value, each with its scale.
            token_bytes = kv_heads * 2 * (dim * kernels.cache_number_bytes + FLOAT_BYTES)
            pool = reach if reach < builder.max_context else None
            self._last_caches[window] = builder.caches.add_paged(pool, token_bytes)
        growth, period = part.scale_growth or (None, None)
        return builder.new(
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

    def _rope(self, rope: parts.Rope) -> Struct:
        if rope.layer_type not in self._ropes:
            self._ropes[rope.layer_type] = self._builder.new(
                "Rope",
                frequencies=rope.frequencies,
                count=len(rope.frequencies),
                offset=self._rotation_size,
                scale=rope.scale,
            )
        return self._ropes[rope.layer_type]

    @property
    def _rotation_size(self) -> int:
        return sum(2 * rope.count for rope in self._ropes.values())

    def _short_convolution(self, part: parts.ShortConvolution) -> Struct:
        convolution = self._convolution(part.convolution)
        return self._builder.new(
            "ShortConvolution",
            **self._linears(key=part.key, gate=part.gate, value=part.value, output=part.output),
            convolution=convolution,
            cache=self._builder.caches.add_paged(convolution.taps, convolution.channels * FLOAT_BYTES),
        )

    def _recurrence(self, part: parts.Recurrence) -> Struct:
        builder, kernels = self._builder, self._kernels
        part.check_activation()
        if part.key_dim % kernels.lanes or part.value_dim % builder.panel:
            raise NotFusable(
                f"the model's recurrent states are not multiples of {kernels.lanes} by {builder.panel}"
            )
        convolution, heads = self._convolution(part.convolution), part.value_heads
        struct = builder.new(
            "Recurrence",
            **self._linears(input=part.inputs, gate=part.gate),
            **self._linears("16-bit", time_step=part.time_step, strength=part.strength),
            **self._linears(output=part.output),
            **dict(zip(("queries_at", "keys_at", "values_at"), part.starts, strict=True)),
            rule=kernels.DELTA_RULE if part.strength else kernels.MAMBA2,
            convolution=convolution,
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
            slot_size=heads * part.key_dim * part.value_dim + (convolution.taps - 1) * convolution.channels,
            step_size=math.ceil((convolution.channels + 2 * heads) / LINE_FLOATS) * LINE_FLOATS,
        )
        builder.caches.add_recurrence(struct)
        return struct

    def _convolution(self, module: nn.Conv1d) -> Struct:
        channels, _, taps = module.weight.shape
        bias = torch.zeros(channels) if module.bias is None else module.bias
        weights = module.weight[:, 0].T
        return self._builder.new("Convolution", weights=weights, bias=bias, taps=taps, channels=channels)[0]

    def _mlp(self, activation: parts.Activation, **fields: Any) -> Struct:
        kind = getattr(self._kernels, ACTIVATIONS[activation.kind])
        return self._builder.new(
            "Mlp", activation=kind, swiglu_alpha=activation.alpha, swiglu_limit=activation.limit, **fields
        )

    def _dense_mlp(self, part: parts.Mlp) -> Struct:
        return self._mlp(part.activation, **self._linears(gate=part.gate, up=part.up, down=part.down))

    def _layer_input_gate(self, part: parts.LayerInputGate) -> Struct:
        linears = self._linears(gate=part.gate, down=part.down)
        start = part.layer * part.gate.module.out_features
        return self._mlp(part.activation, **linears, reads_layer_input=True, layer_input_at=start)

    def _layer_inputs(self, inputs: parts.LayerInputs) -> Struct:
        return self._builder.new(
            "LayerInputs",
            **self._linears(projection=inputs.projection),
            norm=self._gains(inputs.norm),
            size=len(inputs.norm.weight),
            projection_scale=inputs.projection_scale,
            scale=inputs.scale,
        )

    def _moe(self, part: parts.Moe) -> Struct:
        builder, router, count = self._builder, part.router, len(part.experts.down_proj)
        experts = [self._expert(part, index) for index in range(count)]
        if not all(self._reads_alike(experts[0], expert) for expert in experts):
            raise NotFusable("the experts of one layer are quantized in different ways")
        down = experts[0].down.matrix
        builder.reserve(router.top_k * max(down.inputs, down.outputs))
        scales = torch.ones(count) if router.expert_scales is None else router.expert_scales
        norm_fields = ("router_norm", "input_norm", "output_norm", "shared_output_norm")
        return builder.new(
            "Mixture",
            **self._linears("16-bit", router=router.scores, shared_gate=part.shared_gate),
            **dict(zip(norm_fields, map(self._gains, part.norms or ()), strict=False)),
            experts=builder.array("Mlp *", experts),
            shared=part.shared and self._dense_mlp(part.shared),
            count=count,
            top_k=router.top_k,
            sigmoid=router.sigmoid,
            renormalize=router.renormalize,
            scales=scales * router.scale,
            choice_bias=torch.zeros(count) if router.choice_bias is None else router.choice_bias,
        )

    def _expert(self, part: parts.Moe, index: int) -> Struct:
        module = part.experts

        def pack(name: str, rows: slice = parts.ALL) -> Struct:
            biases = getattr(module, f"{name}_bias") if module.has_bias else None
            return self._builder.expert(getattr(module, name), index, rows, biases)

        if not module.has_gate:
            return self._mlp(part.activation, gate=pack("up_proj"), down=pack("down_proj"))
        half = module.gate_up_proj.shape[2 if module.is_transposed else 1] // 2
        halves = slice(0, half), slice(half, None)
        rows = halves if module.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
        gate, up = (pack("gate_up_proj", each) for each in rows)
        return self._mlp(part.activation, gate=gate, up=up, down=pack("down_proj"))

    def _reads_alike(self, one: Struct, other: Struct) -> bool:
        """Whether two experts take their inputs in one encoding: the kernels encode a row once for all."""
        return all(
            self._kernels.same_encoding(ffi.addressof(a, "matrix"), ffi.addressof(b, "matrix"))
            for a, b in ((one.gate, other.gate), (one.up, other.up), (one.down, other.down))
            if a
        )

    def _linears(self, least: Precision = "int4", **fields: parts.Projection | None) -> dict[str, Struct]:
        """A `Linear` for each field that has a projection. None is rounded to less than `least`."""
        return {
            name: self._builder.linear(each.module, each.rows, least) for name, each in fields.items() if each
        }

    def _gains(self, norm: parts.Norm | None) -> Tensor | None:
        if norm and norm.epsilon != self._decoder.final_norm.epsilon:
            raise NotFusable("the model's norms differ in their epsilon")
        return norm.weight if norm else None
