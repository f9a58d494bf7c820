"""A model's config, tokenizer and weights, whatever files they are stored in."""

from typing import Protocol

from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from formwork.engine.options import EngineOptions
from formwork.engine.weights.files import refusing
from formwork.engine.weights.gguf.checkpoint import GgufCheckpoint
from formwork.engine.weights.locating import is_gguf
from formwork.engine.weights.pretrained import PretrainedCheckpoint
from formwork.engine.weights.quantized import Matrix
from formwork.engine.weights.repository import open_repository


class Checkpoint(Protocol):
    """A model's config, tokenizer and weights, in any format of file.

    Weights have the names in the `state_dict` of transformers' text-only causal LM for `config`. A multimodal
    model's other weights keep the names that they have in the model for `outer_config`.

    Nothing that is read stays in memory once the caller drops it. It may be a view of the file: don't write
    to it, and copy what you keep, since each view holds a file descriptor. A file that is missing, broken or
    not supported raises `ModelRefused`.
    """

    name: str
    revision: str | None
    """The commit on the hub at which the model's other files are to be fetched."""
    config: PreTrainedConfig
    """The language model's config. Like the tokenizer, it is there before any weights are downloaded."""
    outer_config: PreTrainedConfig
    """The multimodal model's config, or for a text-only model the same as `config`."""
    trust_remote_code: bool
    quantized: bool
    """Whether the checkpoint's matrices may be quantized. This is known before they are downloaded."""

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase: ...

    @property
    def generation_config(self) -> GenerationConfig: ...

    @property
    def fingerprint(self) -> str | None:
        """A digest of the files of the weights and the config. None for weights in no file."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each of the language model's weights, by the config alone."""

    def inspect(self) -> dict[str, float]:
        """Refuses what the files' headers rule out, without downloading any weights.

        Returns how many bits a weight takes in each quantized matrix, by the matrix's name.
        """

    def __contains__(self, name: str) -> bool: ...

    def tied(self, name: str, other: str) -> bool:
        """Whether two names refer to one weight, as the embeddings and the head often do."""

    def tensor(self, name: str) -> Tensor:
        """A weight in its parameter's shape: in its stored type, or in fp32 if it is quantized."""

    def matrix(self, name: str, expert: int | None = None) -> Matrix:
        """A matrix as it is stored, or one of a stack of experts, which is always [outputs, inputs]."""


def open_checkpoint(options: EngineOptions) -> Checkpoint:
    with refusing(options.model):
        if is_gguf(options.model):
            return GgufCheckpoint(options.model, options.revision)
        return PretrainedCheckpoint(
            open_repository(options.model, options.revision), options.trust_remote_code
        )
