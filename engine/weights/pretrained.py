"""A checkpoint in transformers' layout: a folder or a repository with config.json and safetensors."""

import math
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from huggingface_hub.errors import HTTPError
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from formwork.engine.weights.files import Unreadable, refusing
from formwork.engine.weights.fingerprint import fingerprint_files
from formwork.engine.weights.lazy import Experts, LazyCheckpoint, Reader
from formwork.engine.weights.mapped import StoredTensor
from formwork.engine.weights.methods import choose_method, modelopt
from formwork.engine.weights.methods.method import StoredMatrix, gather_matrices
from formwork.engine.weights.repository import CONFIG, Repository, read_json
from formwork.engine.weights.safetensors import list_tensors, preview_tensors
from formwork.engine.weights.skeleton import build_skeleton, language_config

CONNECTIONS = 8
TOKENIZER_FILES = re.compile(
    r"(tokenizer[^/]*|special_tokens_map|added_tokens)\.json"
    r"|(chat_template|additional_chat_templates/.*)\.jinja"
)


class PretrainedCheckpoint(LazyCheckpoint):
    def __init__(self, repository: Repository, trust_remote_code: bool = False) -> None:
        self._repository, self.name, self.revision = repository, repository.name, repository.revision
        self.trust_remote_code = trust_remote_code
        self._source = {"revision": self.revision, "trust_remote_code": trust_remote_code}
        self.outer_config = AutoConfig.from_pretrained(self.name, **self._source)
        if trust_remote_code and getattr(self.outer_config, "auto_map", None):
            # A model that is built from a config takes its code from here, or else from the main branch.
            self.outer_config.name_or_path = str(repository.fetch_all(["*.py"]))
        quantization = _take_quantization(self.outer_config) or _quantization_beside(repository)
        self._method = choose_method(quantization) if quantization else None
        self.quantized = self._method is not None
        _open_step_limit(self.outer_config.get_text_config())
        self.config = language_config(self.outer_config)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        repository = self._repository
        # Given the name, transformers makes several requests for files that the repository doesn't have.
        is_local = repository.has_at_hand(TOKENIZER_FILES) and not self.trust_remote_code
        place = path.parent if is_local and (path := repository.at_hand("tokenizer.json")) else self.name
        with refusing(f"the tokenizer of {self.name}"):
            # Where mistral-common is installed, transformers prefers its tokenizer, which grammars can't use.
            try:
                tokenizer = AutoTokenizer.from_pretrained(place, mistral_format=False, **self._source)
            except Exception as error:
                if "mistral-common" not in str(error):
                    raise
                raise Unreadable(
                    "it has only Mistral's tekken.json. To read that, run `pip install mistral-common`"
                ) from None
            if not hasattr(tokenizer, "backend_tokenizer"):
                raise Unreadable("it has no tokenizer.json, which constraints need")
        with suppress(OSError, HTTPError):
            repository.listing  # noqa: B018  It is saved for the next start.
        return tokenizer

    @cached_property
    def generation_config(self) -> GenerationConfig:
        with refusing(self.name):
            if path := self._repository.fetch_optional("generation_config.json"):
                return GenerationConfig.from_dict(read_json(path))
            return GenerationConfig.from_model_config(self.outer_config)

    @cached_property
    def fingerprint(self) -> str:
        with refusing(self.name):
            return fingerprint_files(self._repository, [CONFIG, *self._files])

    def inspect(self) -> dict[str, float]:
        return self._quantized_bits

    @cached_property
    def _quantized_bits(self) -> dict[str, float]:
        with refusing(self.name):
            if self._is_downloaded:
                weights = self._weights
            elif self._files[0].endswith(".safetensors"):
                with ThreadPoolExecutor(CONNECTIONS) as pool:
                    weights = self._name_weights(
                        pool.map(partial(preview_tensors, self._repository), self._files)
                    )
                self._check_complete(weights)
            else:
                return super().inspect()
        sizes = {name: _quantized_bytes(weights.get(name)) for name in self.shapes}
        return {name: 8 * size / math.prod(self.shapes[name]) for name, size in sizes.items() if size}

    @cached_property
    def _files(self) -> list[str]:
        return self._repository.weight_files()

    @property
    def _is_downloaded(self) -> bool:
        return self._repository.is_folder or all(map(self._repository.at_hand, self._files))

    def _find_weights(self) -> dict[str, Reader | Experts]:
        if not self._is_downloaded:
            self._repository.fetch_all(self._files)
        return self._name_weights(list_tensors(self._repository.fetch(file)) for file in self._files)

    def _name_weights(self, tables: Iterable[dict[str, StoredTensor]]) -> dict[str, Reader | Experts]:
        from formwork.engine.weights.renaming import lift_language_model, rename_weights

        tensors = {name: read for table in tables for name, read in table.items()}
        stored = gather_matrices(tensors, self._method) if self._method else tensors
        if self.config is self.outer_config:
            return rename_weights(stored, self._skeleton)
        outer = build_skeleton(self.outer_config, trust_remote_code=self.trust_remote_code, multimodal=True)
        return lift_language_model(rename_weights(stored, outer), outer, self._skeleton)


def _take_quantization(config: PreTrainedConfig) -> dict[str, Any] | None:
    """Removes and returns a config's quantization, so that transformers expects plain modules."""
    outer, inner = (
        vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())
    )
    return outer or inner


def _open_step_limit(config: PreTrainedConfig) -> None:
    """Sets a Mamba time-step limit beyond float32's range to infinity, which JSON can't hold."""
    limits = getattr(config, "time_step_limit", None)
    if limits and limits[1] > torch.finfo(torch.float32).max:
        config.time_step_limit = limits[0], math.inf


def _quantization_beside(repository: Repository) -> dict[str, Any] | None:
    path = repository.fetch_optional(modelopt.CONFIG_FILE)
    return read_json(path).get("quantization") if path else None


def _quantized_bytes(weight: Reader | Experts | None) -> int:
    if isinstance(weight, Experts):
        return weight.quantized_bytes
    return weight.size if isinstance(weight, StoredMatrix) else 0
