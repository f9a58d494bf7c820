"""The whole engine on the real model, against transformers' own `generate`."""

import asyncio
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from formwork.engine.loading import load_engine
from formwork.engine.options import EngineOptions
from formwork.engine.request import Request, SamplingParams
from tests.engine.requests import PERSON
from tests.engine.scripted import generate, load_tokenizer
from tests.model import MODEL

LENGTH = 20


def chat(question):
    messages = [{"role": "user", "content": question}]
    return load_tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def references():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompts = [chat(f"Write a paragraph about {topic}.") for topic in ("tides", "old maps", "bread")]
    replies = [
        model.generate(torch.tensor([each]), max_new_tokens=LENGTH, do_sample=False) for each in prompts
    ]
    return [
        (prompt, reply[0, len(prompt) :].tolist()) for prompt, reply in zip(prompts, replies, strict=True)
    ]


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "generic"])
async def test_greedy_output_is_transformers_own(references, fused):
    options = EngineOptions(
        model=MODEL, device="cpu", dtype="float32", fused=fused, step_tokens=16, kv_cache_tokens=88
    )
    requests = [Request(prompt, SamplingParams(temperature=0), max_tokens=LENGTH) for prompt, _ in references]
    async with load_engine(options) as engine:
        alone_and_chunked = await generate(engine, requests[0])
        # Drafts may end a reply before the cache is full, so only this batch is sure to be preempted.
        batched = await asyncio.gather(
            *(generate(engine, replace(each, speculate=False)) for each in requests)
        )
        drafted = await asyncio.gather(*(generate(engine, request) for request in requests))
    assert alone_and_chunked.ids == references[0][1]
    assert [result.ids for result in (*batched, *drafted)] == [reply for _, reply in references] * 2
    assert batched[1].usage.cached_tokens > 0
    assert engine.totals.preemptions > 0


async def test_drafts_do_not_change_the_real_models_replies():
    prompt = chat("Give as JSON: Wendeline Oakhurst is 47 years old.")
    async with load_engine(EngineOptions(model=MODEL, device="cpu", kv_cache_tokens=2048)) as engine:
        for sampling in (
            SamplingParams(temperature=0, logprobs=1),
            SamplingParams(seed=3),
            SamplingParams(1.3, top_p=0.9, seed=4),
        ):
            plain, *drafted = [
                await generate(engine, Request(prompt, sampling, PERSON, max_tokens=40, speculate=speculate))
                for speculate in (False, True, True)
            ]
            for result in drafted:
                assert [(each.id, each.logprobs) for each in result.tokens] == [
                    (each.id, each.logprobs) for each in plain.tokens
                ]
        assert engine.totals.accepted_draft_tokens > 0
