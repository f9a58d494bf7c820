"""Stand-ins for the forward pass of transformers' convolution and recurrent layers.

Each keeps its state in our caches, uses the module's own weights, and runs on one packed row of tokens.
"""

from torch import nn

from formwork.engine.families import MIXER_KINDS
from formwork.engine.families.spec.family import MixerKind
from formwork.engine.models.layers import Convolution, StatefulLayers
from formwork.engine.models.mixers.gated_delta import GatedDeltaNet
from formwork.engine.models.mixers.mamba2 import Mamba2
from formwork.engine.models.mixers.short_conv import ShortConv

_STAND_INS: dict[MixerKind, type[GatedDeltaNet | Mamba2 | ShortConv]] = {
    "gated delta net": GatedDeltaNet,
    "mamba2": Mamba2,
    "short convolution": ShortConv,
}


def replace_mixers(model: nn.Module, layers: StatefulLayers) -> None:
    """Replaces the `forward` of each convolution or recurrent layer, and registers its state."""
    for module in model.modules():
        if kind := MIXER_KINDS.get(type(module).__name__):
            module.forward = mixer = _STAND_INS[kind](module)
            if isinstance(mixer.layer, Convolution):
                layers.convolutions.append(mixer.layer)
            else:
                layers.recurrent.append(mixer.layer)
