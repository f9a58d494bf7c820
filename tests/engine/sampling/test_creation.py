import numpy as np
import pytest
import torch

from formwork.engine.errors import ModelRefused
from formwork.engine.protocols import SampleRow
from formwork.engine.request import SamplingParams
from formwork.engine.sampling import create_sampler
from tests.engine.devices import INTERPRETED


@pytest.mark.skipif(INTERPRETED, reason="the interpreter lifts the refusal")
def test_triton_is_refused_on_the_cpu_with_the_way_out():
    with pytest.raises(ModelRefused, match="--sampler torch"):
        create_sampler("triton", "cpu", 100)


def test_the_mask_buffer_is_built_on_first_use_and_then_reused():
    sampler = create_sampler("auto", "cpu", 100)
    sampler.sample(torch.zeros(1, 100), [SampleRow(SamplingParams(), 0.5)], None)()
    assert sampler._masks._host is None
    first = sampler.mask_buffer(5)
    assert (first.shape, first.dtype) == ((5, 4), np.int32)
    assert np.shares_memory(first, sampler.mask_buffer(3))
    assert sampler.mask_buffer(50).shape == (50, 4)
