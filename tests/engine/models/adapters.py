"""Random LoRA adapters, and the models that they make once merged."""

from copy import deepcopy

import torch

from formwork.engine.weights.lora import Adapter, LoraMatrix


def random_adapter(model, modules, seed):
    generator, rank, matrices = torch.Generator().manual_seed(seed), 2 + seed, {}
    for name, weight in model.named_parameters():
        if name.removesuffix(".weight").endswith(tuple(modules)):
            a, b = (torch.randn(rank, size, generator=generator) / 8 for size in weight.shape[::-1])
            matrices[name] = LoraMatrix(a, b.T.contiguous(), scale=2.0)
    return Adapter(f"adapter{seed}", matrices)


def merged(model, adapter):
    model = deepcopy(model)
    for name, matrix in adapter.matrices.items():
        model.get_parameter(name).add_(matrix.scale * matrix.b @ matrix.a)
    return model
