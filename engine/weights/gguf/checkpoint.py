"""A checkpoint in GGUF files."""

from functools import cached_property
from pathlib import Path

from transformers import AutoConfig, GenerationConfig, PreTrainedTokenizerBase

from formwork.engine.families import GGUF_FORMATS
from formwork.engine.families.spec.projector import LanguageModel
from formwork.engine.weights.files import Unreadable, refusing
from formwork.engine.weights.fingerprint import fingerprint_files
from formwork.engine.weights.gguf.header import DENSE_TYPES, preview_header, read_header
from formwork.engine.weights.gguf.metadata import Metadata
from formwork.engine.weights.gguf.projector import ProjectorCheckpoint, find_projector
from formwork.engine.weights.gguf.tensors import find_weights, quantized_bits
from formwork.engine.weights.gguf.tokenizer import build_tokenizer, stop_tokens
from formwork.engine.weights.lazy import Experts, LazyCheckpoint, Reader
from formwork.engine.weights.locating import find_files, locate

SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class GgufCheckpoint(LazyCheckpoint):
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self._repository, self._files = find_files(name, revision)
        headers = [preview_header(self._repository, file) for file in self._files]
        tensors = {name: tensor for _, table in headers for name, tensor in table.items()}
        self._metadata = metadata = Metadata(headers[0][0], tensors)
        _check_kind(metadata, len(headers))
        self._format = GGUF_FORMATS[metadata.architecture]
        # The config has no dtype: a file may be in F16 although the model's activations overflow that type.
        self.config = self.outer_config = AutoConfig.for_model(**self._format.config(metadata))
        self.config.name_or_path = name
        metadata.check_all_read(self._format.spare_keys)
        self.quantized = any(tensor.type not in DENSE_TYPES for tensor in tensors.values())

    @cached_property
    def fingerprint(self) -> str:
        with refusing(self.name):
            return fingerprint_files(self._repository, self._files)

    def inspect(self) -> dict[str, float]:
        with refusing(self.name):
            return quantized_bits(self._metadata.tensors, self._format, self.config, self.shapes)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        with refusing(f"the tokenizer of {self.name}"):
            return build_tokenizer(self._metadata)

    @cached_property
    def generation_config(self) -> GenerationConfig:
        sampling = self._metadata.renamed(SAMPLING_KEYS, "general.sampling.")
        # The file has them in fp32, where 0.7 is 0.69999999.
        sampling = {name: round(value, 6) for name, value in sampling.items()}
        return GenerationConfig(
            eos_token_id=stop_tokens(self._metadata),
            suppress_tokens=self._metadata.get("tokenizer.ggml.suppress_tokens"),
            do_sample=True,
            **sampling,
        )

    def find_projector(self) -> Path | None:
        """The `mmproj` file beside the model, if one fits it."""
        with refusing(f"the mmproj file of {self.name}"):
            return find_projector(self._repository, self._files[0], self._language)

    def open_projector(self) -> ProjectorCheckpoint | None:
        with refusing(f"the mmproj file of {self.name}"):
            return ProjectorCheckpoint(path, self._language) if (path := self.find_projector()) else None

    @cached_property
    def _language(self) -> LanguageModel:
        tokens = self._metadata.get("tokenizer.ggml.tokens", ())
        return LanguageModel(self.config, self._metadata, {text: id for id, text in enumerate(tokens)})

    def _find_weights(self) -> dict[str, Reader | Experts]:
        tables = [read_header(path)[1] for path in locate(self.name, self.revision)]
        tensors = {name: tensor for table in tables for name, tensor in table.items()}
        return find_weights(tensors, self._format, self.config, self.shapes)


def _check_kind(metadata: Metadata, parts: int) -> None:
    if (count := metadata.get("split.count", 0)) > parts:
        raise Unreadable(f"it is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf")
    if (kind := metadata.get("general.type", "model")) != "model":
        raise Unreadable(f"it holds no language model: its general.type is {kind}")
    if metadata.architecture not in GGUF_FORMATS:
        known = ", ".join(GGUF_FORMATS)
        raise Unreadable(f"its architecture is {metadata.architecture}, and GGUF is read only for {known}")
    if not metadata.get("attention.causal", True):
        raise Unreadable("its attention is not causal")
    if metadata.get("prism.hadamard.version"):
        raise Unreadable("its weights are rotated by a Hadamard transform, which is not supported")
