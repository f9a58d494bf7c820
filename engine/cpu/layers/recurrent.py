"""The mixers that aren't attention: a short convolution, the gated delta rule and Mamba2."""

import math
from typing import Any

import torch
from torch import nn

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.caches import FLOAT_BYTES
from formwork.engine.cpu.layers.decoder import Part
from formwork.engine.cpu.library import Struct
from formwork.engine.errors import NotFusable

LINE_FLOATS = 16


def short_convolution(builder: Builder, module: Any) -> Part:
    convolution = _convolution(builder, module.conv)
    width = convolution.channels
    key, gate, value = (builder.linear(module.in_proj, slice(i * width, (i + 1) * width)) for i in range(3))
    struct = builder.new(
        "ShortConvolution",
        key=key,
        gate=gate,
        value=value,
        output=builder.linear(module.out_proj),
        convolution=convolution,
        cache=builder.caches.add_paged(convolution.taps, width * FLOAT_BYTES),
    )
    return Part(builder.kernels.SHORT_CONVOLUTION, struct, stateful=True)


def gated_delta_net(builder: Builder, module: Any) -> Part:
    heads = module.num_v_heads
    return _recurrence(
        builder,
        module,
        rule=builder.kernels.DELTA_RULE,
        input=builder.linear(module.in_proj_qkv),
        gate=builder.linear(module.in_proj_z),
        time_step=builder.linear(module.in_proj_a, least="16-bit"),
        strength=builder.linear(module.in_proj_b, least="16-bit"),
        key_heads=module.num_k_heads,
        value_heads=heads,
        key_dim=module.head_k_dim,
        value_dim=module.head_v_dim,
        queries_at=0,
        keys_at=module.key_dim,
        values_at=2 * module.key_dim,
        skip=torch.zeros(heads),
        norm=module.norm.weight.repeat(heads),
        norm_size=module.head_v_dim,
        max_time_step=math.inf,
    )


def mamba2(builder: Builder, module: Any) -> Part:
    """Mamba's x, B and C are the values, the keys and the queries."""
    width, channels = module.intermediate_size, module.conv_dim
    return _recurrence(
        builder,
        module,
        rule=builder.kernels.MAMBA2,
        gate=builder.linear(module.in_proj, slice(0, width)),
        input=builder.linear(module.in_proj, slice(width, width + channels)),
        time_step=builder.linear(module.in_proj, slice(width + channels, None), least="16-bit"),
        key_heads=module.n_groups,
        value_heads=module.num_heads,
        key_dim=module.ssm_state_size,
        value_dim=module.head_dim,
        values_at=0,
        keys_at=width,
        queries_at=width + module.n_groups * module.ssm_state_size,
        skip=module.D,
        norm=module.norm.weight,
        norm_size=module.norm.group_size,
        min_time_step=module.time_step_limit[0],
        max_time_step=module.time_step_limit[1],
    )


def _recurrence(builder: Builder, module: Any, **fields: Any) -> Part:
    if module.activation not in ("silu", "swish"):
        raise NotFusable(f"the activation of the model's convolutions is {module.activation}, not silu")
    mixer = builder.new(
        "Recurrence",
        output=builder.linear(module.out_proj),
        convolution=_convolution(builder, module.conv1d),
        decay_rates=module.A_log.exp(),
        time_step_bias=module.dt_bias,
        **fields,
    )
    if mixer.key_dim % builder.kernels.lanes or mixer.value_dim % builder.panel:
        raise NotFusable(
            f"the model's recurrent states are not multiples of {builder.kernels.lanes} by {builder.panel}"
        )
    channels, taps = mixer.convolution.channels, mixer.convolution.taps
    mixer.slot_size = mixer.value_heads * mixer.key_dim * mixer.value_dim + (taps - 1) * channels
    mixer.step_size = math.ceil((channels + 2 * mixer.value_heads) / LINE_FLOATS) * LINE_FLOATS
    builder.caches.add_recurrence(mixer)
    return Part(builder.kernels.RECURRENCE, mixer, stateful=True)


def _convolution(builder: Builder, module: nn.Conv1d) -> Struct:
    channels, _, taps = module.weight.shape
    bias = torch.zeros(channels) if module.bias is None else module.bias
    struct = builder.new(
        "Convolution", weights=module.weight[:, 0].T, bias=bias, taps=taps, channels=channels
    )
    return struct[0]
