"""The runner for any standard decoder: transformers' own layers around paged attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from formwork.engine.models.attention import PagedCache
from formwork.engine.models.batch import pack
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.memory import block_count, host_block_count
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Masks, RunnerInfo, Segment

BLOCK_SIZE = 8
STEP_TOKENS = 256


class GenericRunner:
    def __init__(self, decoder: PagedDecoder, options: EngineOptions, precision: str | None = None) -> None:
        """`precision` names the weights' type, where that is not the type of the activations."""
        token_bytes = PagedCache.token_bytes(decoder.layers, decoder.dtype)
        step_tokens = options.step_tokens or STEP_TOKENS
        precision = precision or str(decoder.dtype).removeprefix("torch.")
        if decoder.device.type == "cpu":
            blocks = host_block_count(options, BLOCK_SIZE, token_bytes, decoder.max_context)
        else:
            free, _ = torch.cuda.mem_get_info(decoder.device)
            blocks = block_count(options, BLOCK_SIZE, token_bytes, free // 2, decoder.max_context)
        self.info = RunnerInfo(
            description=f"generic layers on {decoder.device}, {precision} weights",
            vocab_size=decoder.vocab_size,
            max_context=decoder.max_context,
            block_size=BLOCK_SIZE,
            block_count=blocks,
            step_tokens=step_tokens,
            max_logit_rows=step_tokens,
        )
        self._decoder = decoder
        self._cache = PagedCache(decoder.layers, blocks, BLOCK_SIZE, decoder.dtype, decoder.device)

    @torch.no_grad()
    def forward(self, segments: Sequence[Segment]) -> Tensor:
        batch = pack(segments, BLOCK_SIZE)
        tokens, positions, logit_rows = (
            torch.from_numpy(column).to(self._decoder.device, torch.long)
            for column in (batch.tokens, batch.positions, batch.logit_rows)
        )
        return self._decoder.hidden(tokens, positions, self._cache.attention(batch))[logit_rows]

    @torch.no_grad()
    def logits(self, hidden: Tensor, masks: Masks | None) -> Tensor:
        if not len(hidden):
            return hidden.new_empty(0, self.info.vocab_size)
        return self._decoder.logits(hidden)
