"""Gemma 2: capped attention scores, and a norm on both sides of each sublayer. Norms store weight - 1."""

from typing import Any

from formwork.engine.families.spec.family import ANY_VALUE, Family, SameAs
from formwork.engine.families.spec.layers import attention, sandwich_decoder
from formwork.engine.families.spec.parts import Decoder, Rope


def _describe(body: Any) -> Decoder:
    rope, cap = Rope(body.rotary_emb), body.config.attn_logit_softcapping
    return sandwich_decoder(body, lambda layer: attention(layer.self_attn, rope, softcap=cap), offset=1)


FAMILY = Family(
    "Gemma 2",
    ("gemma2",),
    _describe,
    implied={"hidden_act": ANY_VALUE, "sliding_window_size": SameAs("sliding_window")},
    tensor_parallel={},
)
