"""The supported model families. Each module here describes one, as `FAMILY`.

The CPU's and the GPU's fused layers, the GGUF reader, the image encoder and tensor parallelism all read it.
Every start imports all of them. So they import image processors only where they use them, since those bring
all of transformers' modelling code.
"""

from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedConfig

from formwork.engine.errors import NotFusable
from formwork.engine.families.spec.family import Family
from formwork.engine.families.spec.parts import Decoder

if TYPE_CHECKING:
    from transformers import PreTrainedModel

FAMILIES: list[Family] = [
    import_module(f"{__name__}.{module.name}").FAMILY for module in iter_modules(__path__) if not module.ispkg
]
GGUF_FORMATS = {name: each for family in FAMILIES for name, each in family.gguf.items()}
IMAGE_LAYOUTS = {name: each for family in FAMILIES for name, each in family.images.items()}
PROJECTOR_FORMATS = {name: each for family in FAMILIES for name, each in family.projectors.items()}
MIXER_KINDS = {name: each for family in FAMILIES for name, each in family.mixers.items()}
TEXT_ONLY_TWINS = {name: each for family in FAMILIES for name, each in family.text_only_twins.items()}

_BY_MODEL_TYPE = {name: family for family in FAMILIES for name in family.model_types}
_UNLISTED = Family("Any other decoder", model_types=())


def family_of(model_type: str) -> Family:
    """Returns the model family for a config's `model_type`, or an empty one if the type is unknown."""
    return _BY_MODEL_TYPE.get(model_type, _UNLISTED)


def check_described(config: PreTrainedConfig) -> Callable[[Any], Decoder]:
    """Returns the function that describes a model's layers for the fused kernels, or raises `NotFusable`."""
    if not (read := family_of(config.model_type).describe):
        raise NotFusable(f"they don't cover the architecture {config.model_type}")
    return read


def describe(model: "PreTrainedModel") -> Decoder:
    """Describes a causal LM's layers for the fused CPU and GPU kernels. Raises `NotFusable`."""
    read, model_type = check_described(model.config), model.config.model_type
    # A family describes transformers' own layers, which a repository's code may have replaced.
    if not type(model).__module__.startswith("transformers.models."):
        raise NotFusable(f"{type(model).__name__} is not transformers' own model of the type {model_type}")
    return read(model.get_decoder())
