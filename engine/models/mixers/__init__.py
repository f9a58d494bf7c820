"""Stand-ins for transformers' convolution and recurrent layers, which keep their state in our caches.

Each reuses the weights and submodules of the stock layer, and runs on one packed row of tokens.
"""

from torch import nn

from formwork.engine.models.layers import Convolution, StatefulLayers
from formwork.engine.models.mixers.gated_delta import GatedDeltaNet
from formwork.engine.models.mixers.mamba2 import Mamba2
from formwork.engine.models.mixers.short_conv import ShortConv

MIXERS: dict[str, type[GatedDeltaNet | Mamba2 | ShortConv]] = {
    "BambaMixer": Mamba2,
    "GraniteMoeHybridMambaLayer": Mamba2,
    "Lfm2MoeShortConv": ShortConv,
    "Lfm2ShortConv": ShortConv,
    "NemotronHMamba2Mixer": Mamba2,
    "Qwen3_5GatedDeltaNet": GatedDeltaNet,
    "Qwen3_5MoeGatedDeltaNet": GatedDeltaNet,
}
"""By the name of the stock class."""


def replace_mixers(model: nn.Module, layers: StatefulLayers) -> None:
    """Puts the stand-ins in the model, and adds what they keep to `layers`."""
    for name, module in list(model.named_modules()):
        if kind := MIXERS.get(type(module).__name__):
            model.set_submodule(name, mixer := kind(module))
            if isinstance(mixer.layer, Convolution):
                layers.convolutions.append(mixer.layer)
            else:
                layers.recurrent.append(mixer.layer)
