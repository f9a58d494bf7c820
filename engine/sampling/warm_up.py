"""Compiles the output head's and the sampler's kernels. Each takes seconds, which would stall all streams."""

from itertools import product

from formwork.engine.gpu.graphs import token_buckets
from formwork.engine.models.parity import lone_segment
from formwork.engine.protocols import Masks, Runner, Sampler, SampleRow
from formwork.engine.request import SamplingParams


def warm_up(sampler: Sampler, runner: Runner) -> None:
    """Runs each variant of the head's and the sampler's kernels once. The runner's caches must be unused."""
    hidden = runner.forward([lone_segment(runner.info, [0])._replace(logit_offsets=[0])])
    # A packed head chooses its kernel by the number of rows, as the products of a pass do.
    for rows in token_buckets(runner.info.max_logit_rows):
        runner.logits(hidden.repeat(rows, 1), None)
    bits = sampler.mask_buffer(1)
    bits[:] = -1
    # A bias makes a variant, since it converts the logits to float32.
    for masks, top_k, bias in product((None, Masks(bits, [0])), (0, 2), ({}, {0: 1.0})):
        row = SampleRow(SamplingParams(top_k=top_k, logit_bias=bias, logprobs=1), uniform=0.5)
        sampler.sample(runner.logits(hidden, masks), [row], masks)()
