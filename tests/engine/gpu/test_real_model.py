"""The real model gives the same replies through the kernels as through plain torch."""

import asyncio
from functools import partial

import pytest
import torch
from huggingface_hub import constants, try_to_load_from_cache
from transformers import AutoModelForCausalLM

from formwork.engine.engine import Engine
from formwork.engine.gpu.runner import TritonRunner
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.runner import GenericRunner
from formwork.engine.options import EngineOptions
from formwork.engine.request import Request, SamplingParams
from formwork.engine.sampling import create_sampler
from formwork.grammar.constraints import Regex
from tests.engine.devices import INTERPRETED, KERNEL_DEVICE, NEEDS_KERNELS
from tests.engine.scripted import encode, generate, load_tokenizer
from tests.model import MODEL, load_vocabulary

pytestmark = NEEDS_KERNELS

OPTIONS = EngineOptions(kv_cache_tokens=512, step_tokens=32)
TOKENS = 3 if INTERPRETED else 40


async def replies(runner, sampler_kind):
    vocabulary = load_vocabulary()
    sampler = partial(create_sampler, sampler_kind, KERNEL_DEVICE, vocabulary.size)
    requests = [
        Request(encode("The sky is"), SamplingParams(temperature=0, logprobs=0), max_tokens=TOKENS),
        Request(
            encode("Once"), SamplingParams(seed=7, top_p=0.9, logprobs=0), Regex("[a-z ]+"), max_tokens=TOKENS
        ),
    ]
    async with Engine(runner, sampler, load_tokenizer(), vocabulary, OPTIONS) as engine:
        results = await asyncio.gather(*(generate(engine, request) for request in requests))
    return [token for result in results for token in result.tokens]


async def test_greedy_and_seeded_replies_match():
    if constants.HF_HUB_OFFLINE and not try_to_load_from_cache(MODEL, "model.safetensors"):
        pytest.skip("offline, and the model is not in the cache")
    decoder = PagedDecoder(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(KERNEL_DEVICE))
    expected = await replies(GenericRunner(decoder, OPTIONS), "torch")
    actual = await replies(TritonRunner(decoder, OPTIONS), "triton")
    assert len(actual) > TOKENS
    assert [token.id for token in actual] == [token.id for token in expected]
    assert [token.logprobs.chosen for token in actual] == pytest.approx(
        [token.logprobs.chosen for token in expected], abs=1e-3
    )
