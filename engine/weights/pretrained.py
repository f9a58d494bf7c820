"""A checkpoint in transformers' layout: a folder or a repository with config.json and safetensors."""

from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils.hub import cached_file, get_checkpoint_shard_files

from formwork.engine.weights.files import Unreadable, fingerprint_files, refusing
from formwork.engine.weights.lazy import Experts, LazyCheckpoint, Reader
from formwork.engine.weights.methods import choose_method
from formwork.engine.weights.methods.method import gather_matrices
from formwork.engine.weights.renaming import lift_language_model, rename_weights
from formwork.engine.weights.safetensors import list_tensors
from formwork.engine.weights.skeleton import build_skeleton, language_config

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class PretrainedCheckpoint(LazyCheckpoint):
    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        self.name, self.trust_remote_code = name, trust_remote_code
        self.outer_config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        self._quantization = _take_quantization(self.outer_config)
        self._method = choose_method(self._quantization) if self._quantization else None
        self.quantized = self._method is not None
        self.config = language_config(self.outer_config)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        with refusing(f"the tokenizer of {self.name}"):
            tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)
            if not hasattr(tokenizer, "backend_tokenizer"):
                raise Unreadable("it has no tokenizer.json, which constraints need")
        return tokenizer

    @cached_property
    def generation_config(self) -> GenerationConfig:
        with refusing(self.name):
            if self._fetch("generation_config.json"):
                return GenerationConfig.from_pretrained(self.name)
            return GenerationConfig.from_model_config(self.outer_config)

    @cached_property
    def fingerprint(self) -> str:
        with refusing(self.name):
            return fingerprint_files(self._files, f"{self.outer_config.to_json_string()}{self._quantization}")

    @cached_property
    def _files(self) -> list[Path]:
        for file in WEIGHT_FILES:
            if whole := self._fetch(file):
                return [Path(whole)]
            if index := self._fetch(f"{file}.index.json"):
                return [Path(shard) for shard in get_checkpoint_shard_files(self.name, index)[0]]
        raise Unreadable(f"it has no {WEIGHT_FILES[0]} (for GGUF, name the file, or REPO:QUANT)")

    def _fetch(self, file: str) -> str | None:
        return cached_file(self.name, file, _raise_exceptions_for_missing_entries=False)

    def _find_weights(self) -> dict[str, Reader | Experts]:
        tensors = {name: read for path in self._files for name, read in list_tensors(path).items()}
        stored = gather_matrices(tensors, self._method) if self._method else tensors
        if self.config is self.outer_config:
            return rename_weights(stored, self._skeleton)
        outer = build_skeleton(self.outer_config, trust_remote_code=self.trust_remote_code, multimodal=True)
        return lift_language_model(rename_weights(stored, outer), outer, self._skeleton)


def _take_quantization(config: PreTrainedConfig) -> dict[str, Any] | None:
    """Left in the config, it would have transformers expect quantized modules."""
    outer, inner = (
        vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())
    )
    return outer or inner
