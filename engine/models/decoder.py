"""A transformers model, run on one packed row of tokens with our attention and recurrences."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from formwork.engine.models.architecture import max_context, refuse, sliding_window
from formwork.engine.models.context import ForwardContext, forward_context
from formwork.engine.models.image_hooks import hook_images
from formwork.engine.models.layers import AttentionLayer, StatefulLayers
from formwork.engine.models.mixers import replace_mixers

IMPLEMENTATION = "formwork"

Value = TypeVar("Value")

_current_attention: ContextVar[Callable[..., Tensor]] = ContextVar("attention")


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **settings: Any
) -> tuple[Tensor, None]:
    rows = (states[0].transpose(0, 1) for states in (query, key, value))
    return _current_attention.get()(module, settings, *rows)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)


class PagedDecoder:
    """A causal LM from transformers, adapted to the paged caches and split into body and head."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel) -> None:
        self.max_context = max_context(model.config)
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.layers = StatefulLayers()
        self.fused: Callable[[Tensor, Tensor, ForwardContext], Tensor] | None = None
        """The model's fused GPU layers. If set, they run in place of transformers' decoder layers."""
        self.model = model
        body = model.get_decoder()
        self._body = body.forward
        model.set_attn_implementation(IMPLEMENTATION)

        output = self._find_attention_layers()
        if not self.layers.attention:
            refuse(model.config, "none of its layers uses transformers' attention interface")
        replace_mixers(model, self.layers)
        hook_images(body)
        # With a body that returns its input, the model's own forward pass is the head, along with
        # whatever scaling or capping the architecture puts around it.
        output_type = type(output)
        body.forward = lambda *_, inputs_embeds, **__: output_type(last_hidden_state=inputs_embeds)
        self.vocab_size: int = self.logits(output.last_hidden_state[0]).shape[-1]

    def hidden(self, tokens: Tensor, rope_positions: Tensor, context: ForwardContext) -> Tensor:
        if context.images:
            # The image token may lie beyond the tables, and a per-layer table reads the pad token there.
            pad_token = getattr(self.model.config, "pad_token_id", None) or 0
            tokens = tokens.index_fill(0, context.images.rows, pad_token % self.vocab_size)
        layers = iter(self.layers.attention)
        with _set(forward_context, context):
            if self.fused:
                return self.fused(tokens, rope_positions, context)
            output = self._run_body(
                tokens, rope_positions, lambda _, __, *states: context.attend(next(layers), *states)
            )
        return output.last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.model(inputs_embeds=hidden[None], use_cache=False).logits[0]

    def _run_body(self, tokens: Tensor, positions: Tensor, attention: Callable[..., Tensor]) -> Any:
        with _set(_current_attention, attention):
            return self._body(input_ids=tokens[None], position_ids=positions[None], use_cache=False)

    def _find_attention_layers(self) -> Any:
        """Finds a model's attention layers by running one token. Returns the decoder's output."""
        stored: list[Tensor] = []

        def note(module: nn.Module, settings: dict, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            # A layer that shares an earlier one's KV is handed that layer's very keys.
            cache = next((index for index, keys in enumerate(stored) if keys.is_set_to(key)), len(stored))
            if stores_kv := cache == len(stored):
                stored.append(key)
            _, heads, key_dim = query.shape
            index = getattr(module, "layer_idx", None) or len(self.layers.attention)
            layer = AttentionLayer(
                cache=cache,
                heads=heads,
                kv_heads=key.shape[1],
                key_dim=key_dim,
                value_dim=value.shape[2],
                scale=settings.get("scaling") or key_dim**-0.5,
                window=settings.get("sliding_window") or sliding_window(self.model.config, index),
                softcap=settings.get("softcap"),
                sinks=settings.get("s_aux"),
                stores_kv=stores_kv,
            )
            self.layers.attention.append(layer)
            return value.new_zeros(1, heads, layer.value_dim)

        zero = torch.zeros(1, dtype=torch.long, device=self.device)
        return self._run_body(zero, zero, note)


@contextmanager
def _set(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    previous = variable.set(value)
    try:
        yield
    finally:
        variable.reset(previous)
