"""A transformers model, run on one packed row of tokens with an attention function of ours."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from formwork.engine.models.architecture import max_context, refuse, sliding_window

IMPLEMENTATION = "formwork"


@dataclass(frozen=True)
class AttentionLayer:
    index: int
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    window: int | None
    """How many positions a query sees, its own included."""
    softcap: float | None
    sinks: Tensor | None
    """For each head, a score that joins the softmax and has no value."""


Attend = Callable[[AttentionLayer, Tensor, Tensor, Tensor], Tensor]
"""Stores a layer's keys and values, and attends. Every tensor is (tokens, heads, dim)."""

# Not an argument of the pass, because some models don't hand their keyword arguments down.
_current_attention: ContextVar[Callable[..., Tensor]] = ContextVar("attention")


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **settings: Any
) -> tuple[Tensor, None]:
    rows = (states[0].transpose(0, 1) for states in (query, key, value))
    return _current_attention.get()(settings, *rows)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)


class PagedDecoder:
    """Takes the model over, and splits it into its body and its head."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel) -> None:
        self.max_context = max_context(model.config)
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.layers: list[AttentionLayer] = []
        self._model = model
        body = model.get_decoder()
        self._body = body.forward
        model.set_attn_implementation(IMPLEMENTATION)

        zero = torch.zeros(1, dtype=torch.long, device=self.device)
        output = self._run_body(zero, zero, self._note_layer)
        if not self.layers:
            refuse(model.config, "its layers don't use transformers' attention interface")
        # With a body that returns its input, the model's own forward pass is the head, along with
        # whatever scaling or capping the architecture puts around it.
        output_type = type(output)
        body.forward = lambda *_, inputs_embeds, **__: output_type(last_hidden_state=inputs_embeds)
        self.vocab_size: int = self.logits(output.last_hidden_state[0]).shape[-1]

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        layers = iter(self.layers)
        output = self._run_body(tokens, positions, lambda _, *states: attend(next(layers), *states))
        return output.last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]

    def _run_body(self, tokens: Tensor, positions: Tensor, attention: Callable[..., Tensor]) -> Any:
        previous = _current_attention.set(attention)
        try:
            return self._body(input_ids=tokens[None], position_ids=positions[None], use_cache=False)
        finally:
            _current_attention.reset(previous)

    def _note_layer(self, settings: dict[str, Any], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        index = len(self.layers)
        _, heads, key_dim = query.shape
        self.layers.append(
            AttentionLayer(
                index=index,
                heads=heads,
                kv_heads=key.shape[1],
                key_dim=key_dim,
                value_dim=value.shape[2],
                scale=settings.get("scaling") or key_dim**-0.5,
                window=settings.get("sliding_window") or sliding_window(self._model.config, index),
                softcap=settings.get("softcap"),
                sinks=settings.get("s_aux"),
            )
        )
        return value.new_zeros(1, heads, value.shape[2])
