"""Runs every variant of a sampler once. Each takes seconds to compile, which would stall all streams."""

from itertools import product

from formwork.engine.models.parity import lone_segment
from formwork.engine.protocols import Masks, Runner, Sampler, SampleRow
from formwork.engine.request import SamplingParams


def warm_up(sampler: Sampler, runner: Runner) -> None:
    """The runner's caches must be unused. A bias makes a variant since it widens the logits."""
    hidden = runner.forward([lone_segment(runner.info, [0])._replace(logit_offsets=[0])])
    bits = sampler.mask_buffer(1)
    bits[:] = -1
    for masks, top_k, bias in product((None, Masks(bits, [0])), (0, 2), ({}, {0: 1.0})):
        row = SampleRow(SamplingParams(top_k=top_k, logit_bias=bias), uniform=0.5)
        sampler.sample(runner.logits(hidden, masks), [row], masks)()
