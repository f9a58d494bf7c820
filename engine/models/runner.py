"""The runner for any supported decoder, on any device: transformers' own layers and plain torch."""

from collections.abc import Sequence

from torch import Tensor

from formwork.engine.models.batch import pack
from formwork.engine.models.caches import Caches, cache_costs
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.device import on_device, running_on
from formwork.engine.models.memory import HOST_STEP_TOKENS, SizeCaches, host_cache_sizes
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import Masks, RunnerInfo, Segment

BLOCK_SIZE = 8


class GenericRunner:
    def __init__(
        self,
        decoder: PagedDecoder,
        options: EngineOptions,
        precision: str | None = None,
        size_caches: SizeCaches = host_cache_sizes,
    ) -> None:
        """Builds the generic runner.

        `precision` names the weights' type, if it is not that of the activations.
        """
        step_tokens = options.step_tokens or HOST_STEP_TOKENS
        precision = precision or str(decoder.dtype).removeprefix("torch.")
        costs = cache_costs(decoder.layers, decoder.dtype, options.fp8_kv)
        sizes = size_caches(costs, options, BLOCK_SIZE, step_tokens, decoder.max_context)
        self.info = RunnerInfo(
            description=f"generic layers on {decoder.device}, {precision} weights",
            vocab_size=decoder.vocab_size,
            max_context=decoder.max_context,
            block_size=BLOCK_SIZE,
            step_tokens=step_tokens,
            max_logit_rows=step_tokens,
            **sizes._asdict(),
        )
        self._decoder = decoder
        self._caches = Caches(
            decoder.layers, sizes, BLOCK_SIZE, decoder.dtype, decoder.device, options.fp8_kv
        )

    def forward(self, segments: Sequence[Segment]) -> Tensor:
        batch = pack(segments, BLOCK_SIZE)
        with running_on(self._decoder.device):
            tokens, positions, logit_rows = (
                on_device(column, self._decoder.device)
                for column in (batch.tokens, batch.rope_positions[0], batch.logit_rows)
            )
            return self._decoder.hidden(tokens, positions, self._caches.context(batch))[logit_rows]

    def logits(self, hidden: Tensor, masks: Masks | None) -> Tensor:
        with running_on(self._decoder.device):
            return self._decoder.logits(hidden) if len(hidden) else hidden.new_empty(0, self.info.vocab_size)
