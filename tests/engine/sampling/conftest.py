from functools import partial

import pytest
import torch

from formwork.engine.sampling import create_sampler
from formwork.engine.sampling.batched import BatchedSampler
from tests.engine.devices import KERNEL_DEVICE, NEEDS_GPU, NEEDS_KERNELS
from tests.engine.sampling.reference import run

CPU = torch.device("cpu")


@pytest.fixture(
    params=[
        pytest.param((partial(create_sampler, "torch"), CPU), id="host"),
        pytest.param((BatchedSampler, CPU), id="batched"),
        pytest.param((partial(create_sampler, "torch"), torch.device("cuda")), id="cuda", marks=NEEDS_GPU),
        pytest.param((partial(create_sampler, "triton"), KERNEL_DEVICE), id="triton", marks=NEEDS_KERNELS),
    ]
)
def sample(request):
    """A fixture that samples with each kind of sampler in turn."""
    create, device = request.param
    return lambda logits, *batch: run(create(device, logits.shape[1]), logits.to(device), *batch)
