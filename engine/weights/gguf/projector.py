"""The vision tower of a GGUF model, from the `mmproj` file beside it."""

import re
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import AutoConfig

from formwork.engine.families import PROJECTOR_FORMATS
from formwork.engine.families.spec.projector import LanguageModel
from formwork.engine.weights.files import Unreadable
from formwork.engine.weights.gguf.header import read_header
from formwork.engine.weights.gguf.metadata import Metadata
from formwork.engine.weights.lazy import Experts, LazyCheckpoint, Reader
from formwork.engine.weights.locating import locate_projectors
from formwork.engine.weights.quantized import dense
from formwork.engine.weights.repository import Repository
from formwork.engine.weights.skeleton import build_skeleton, decoder_prefix

if TYPE_CHECKING:
    from transformers import PreTrainedModel

SPARE_KEYS = (
    *("has_", "audio.", "use_gelu", "vision.attention.", "vision.block_count", "vision.feed_forward_length"),
    *("vision.image_size", "vision.image_mean", "vision.image_std", "vision.projection_dim"),
)
"""The `mmproj` keys that may go unread. The converter writes them even where they mean nothing."""
AUDIO_TENSORS = ("a.", "mm.a.")
SECOND_FRAME = ".1"
"""The suffix of the GGUF tensor for the second frame of a vision tower's patch convolution."""


class ProjectorCheckpoint(LazyCheckpoint):
    """The checkpoint of an `mmproj` file: a multimodal model's weights for images."""

    def __init__(self, path: Path, language: LanguageModel) -> None:
        self._metadata = metadata = Metadata(*read_header(path))
        self.name, self._format = str(path), PROJECTOR_FORMATS[_kind(metadata)]
        _mend_swapped_mlps(metadata)
        self.config = self.outer_config = AutoConfig.for_model(**self._format.config(metadata, language))
        self.image_processor = self._format.processor(metadata)
        metadata.check_all_read((*SPARE_KEYS, *self._format.spare_keys))
        self._find_weights()  # A file that lacks a tensor is refused now, and not at the first image.

    @cached_property
    def _skeleton(self) -> "PreTrainedModel":
        return build_skeleton(self.config, multimodal=True)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        left_out, weights = (decoder_prefix(self._skeleton), "lm_head."), self._skeleton.state_dict()
        return {name: tuple(each.shape) for name, each in weights.items() if not name.startswith(left_out)}

    def _find_weights(self) -> dict[str, Reader | Experts]:
        unused = {name for name in self._metadata.tensors if not name.startswith(AUDIO_TENSORS)}
        names = self._format.names
        weights: dict[str, Reader | Experts] = {}
        for name, shape in self.shapes.items():
            stored = _gguf_name(name, names(self.config) if callable(names) else names)
            parts = [part for part in (stored, stored + SECOND_FRAME) if part in unused]
            if stored not in parts:
                raise Unreadable(f"it lacks the tensor {stored}")
            unused.difference_update(parts)
            weights[name] = partial(self._read, parts, shape)
        if unused:
            raise Unreadable(f"its tensor {min(unused)} has no place in a {self.config.model_type} model")
        return weights

    def _read(self, parts: list[str], shape: tuple[int, ...]) -> Tensor:
        first, *others = (dense(self._metadata.tensors[part]()) for part in parts)
        weight = self._format.restore(parts[0], torch.stack([first, *others], 2) if others else first)
        return weight if shape else weight.squeeze()


def find_projector(repository: Repository, file: str, language: LanguageModel) -> Path | None:
    """Finds the `mmproj` file that fits a model, or None. Raises `Unreadable` if several do."""
    architecture = language.metadata["general.architecture"]
    kinds = [
        kind
        for kind, each in PROJECTOR_FORMATS.items()
        if architecture in each.architectures and each.marker in language.token_ids
    ]
    files = (
        {path: Metadata(*read_header(path)) for path in locate_projectors(repository, file)} if kinds else {}
    )
    fitting = [
        path
        for path, metadata in files.items()
        if _kind(metadata) in kinds and metadata.get("vision.projection_dim") == language.config.hidden_size
    ]
    if files and not fitting:
        raise Unreadable(f"{next(iter(files)).name} is made for another model")
    own_name = language.metadata.get("general.name")
    fitting = [path for path in fitting if files[path].get("general.name") == own_name] or fitting
    if len({files[path].get("general.name") for path in fitting}) > 1:
        names = ", ".join(path.name for path in fitting)
        raise Unreadable(f"several models' files fit it ({names}). Give each model a folder of its own")
    return fitting[0] if fitting else None


def _kind(metadata: Metadata) -> str:
    """Returns the type of an `mmproj` file's vision tower. A file with an audio tower has two types."""
    return metadata.get("vision.projector_type", metadata.get("projector_type"))


def _gguf_name(parameter: str, names: Mapping[str, str]) -> str:
    for pattern, name in names.items():
        if match := re.search(rf"\.(?:{pattern})(?P<suffix>\.\w+)?$", parameter):
            return match.expand(name) + (match["suffix"] or "")
    raise Unreadable(f"GGUF has no name for {parameter}")


def _mend_swapped_mlps(metadata: Metadata) -> None:
    """Swaps the names of each MLP's two matrices back, in a file from an early converter."""
    second = metadata.tensors.get("v.blk.0.ffn_down.weight")
    if second and second.data.shape[0] != metadata["vision.embedding_length"]:
        swapped = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        metadata.tensors = {
            re.sub("ffn_up|ffn_down", lambda match: swapped[match[0]], name): tensor
            for name, tensor in metadata.tensors.items()
        }
