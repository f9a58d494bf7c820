"""The record that holds all facts about one family of models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from formwork.engine.families.spec.gguf import GgufFormat
from formwork.engine.families.spec.images import ImageLayout
from formwork.engine.families.spec.parts import Decoder
from formwork.engine.families.spec.projector import ProjectorFormat

MixerKind = Literal["short convolution", "gated delta net", "mamba2"]
ANY_VALUE = object()


class SameAs(NamedTuple):
    """A marker for a config key whose value must equal that of another key."""

    key: str


@dataclass(frozen=True)
class Family:
    name: str
    """The model family's name in the manual's table of models."""
    model_types: tuple[str, ...]
    """The values of a config's `model_type` that mark a language model as one of this model family."""
    describe: Callable[[Any], Decoder] | None = None
    """The function that describes a model family's layers for the fused CPU and GPU kernels.

    If it is None, the family runs on transformers' modules.
    """
    mixers: Mapping[str, MixerKind] = field(default_factory=dict)
    """The kinds of a model family's recurrent and convolution layers, by transformers' class name."""
    implied: Mapping[str, Any] = field(default_factory=dict)
    """A model family's config keys that transformers ignores, each with the value that its code implies.

    That may be `SameAs` or `ANY_VALUE`. A config with another value is refused.
    """
    tensor_parallel: Mapping[str, str] | None = None
    """A model family's config sizes, beyond heads and MLP widths, that tensor parallelism divides.

    None refuses tensor parallelism: a cut can be wrong with every shape right, as where a norm spans heads.
    """
    yarn_factor: int = 1
    """The YaRN factor by which a model family's makers say that its context can be extended."""
    trained_contexts: Mapping[int, int] = field(default_factory=dict)
    """For each context length that a config may state, the trained length that YaRN scales from."""
    gguf: Mapping[str, GgufFormat] = field(default_factory=dict)
    """How a model family's GGUF files are read, by their `general.architecture`."""
    images: Mapping[str, type[ImageLayout]] = field(default_factory=dict)
    """How a model family's multimodal models lay out an image in the prompt, by their `model_type`."""
    projectors: Mapping[str, ProjectorFormat] = field(default_factory=dict)
    """How a model family's GGUF vision files (`mmproj`) are read, by their `clip.projector_type`."""
    text_only_twins: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For model types with no causal LM in transformers, the config changes to a text-only type with one.

    On text, such a model's M-RoPE equals that type's plain RoPE.
    """
