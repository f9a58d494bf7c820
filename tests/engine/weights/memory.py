"""A checkpoint over a model that is already in memory."""

from collections.abc import Mapping
from functools import partial

from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from formwork.engine.weights.lazy import Experts, LazyCheckpoint, Reader
from formwork.engine.weights.quantized import Matrix
from formwork.engine.weights.renaming import lift_language_model
from formwork.engine.weights.skeleton import language_config


class MemoryCheckpoint(LazyCheckpoint):
    """A checkpoint over a model in memory. `replaced` stands in for some of its weights."""

    fingerprint = None

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None = None,
        replaced: Mapping[str, Matrix | list[Matrix]] | None = None,
    ) -> None:
        self.name = model.config.name_or_path or model.config.model_type
        self.outer_config, self.config = model.config, language_config(model.config)
        self.tokenizer = tokenizer
        self.generation_config = getattr(model, "generation_config", None) or GenerationConfig()
        self._model, self._replaced = model, replaced or {}
        self.quantized = bool(replaced)

    def _find_weights(self) -> dict[str, Reader | Experts]:
        weights = _readers(self._model.state_dict())
        if self.config is not self.outer_config:
            weights = lift_language_model(weights, self._model, self._skeleton)
        return weights | _readers(self._replaced)


def _readers(weights: Mapping[str, Matrix | list[Matrix]]) -> dict[str, Reader | Experts]:
    return {
        name: Experts(len(weight), weight.__getitem__)
        if isinstance(weight, list)
        else partial(lambda matrix: matrix, weight)
        for name, weight in weights.items()
    }
