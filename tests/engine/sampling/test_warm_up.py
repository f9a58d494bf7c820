from itertools import product

import torch

from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.runner import GenericRunner
from formwork.engine.sampling.batched import BatchedSampler
from formwork.engine.sampling.warm_up import warm_up
from tests.engine.gpu.models import OPTIONS, tiny_model


def test_every_variant_that_a_request_can_need_is_run():
    variants = set()

    class Noting(BatchedSampler):
        def _choose(self, logits, bits, settings, truncates):
            variants.add((logits.dtype, bits is not None, truncates))
            return super()._choose(logits, bits, settings, truncates)

    runner = GenericRunner(PagedDecoder(tiny_model(dtype=torch.bfloat16, device="cpu")), OPTIONS)
    warm_up(Noting(torch.device("cpu"), runner.info.vocab_size), runner)
    assert variants == set(product((torch.bfloat16, torch.float32), (False, True), (False, True)))
