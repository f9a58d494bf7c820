"""Tiny models of each kind, loaded from their folders and served by the real engine."""

import asyncio
import gc
import json
import logging
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from formwork.engine import loading
from formwork.engine.errors import ModelRefused
from formwork.engine.models.generation import read_template
from formwork.engine.options import EngineOptions
from formwork.engine.request import Request, SamplingParams
from formwork.grammar.constraints import JsonSchema, Regex
from tests.engine.models.saved import save_tiny_model
from tests.engine.models.tiny import reference_logits
from tests.engine.scripted import generate

KINDS = [
    "qwen3_5_moe",
    "gemma4",
    "gemma4_moe",
    "lfm2",
    "granite4_h",
    "nemotron_h",
    "qwen3_5_vl",
    "ministral3",
]
SHARED = "Copy the sample as it is, and keep its order:</s>"
WORDS = Regex("[a-f]{9} and then [g-m]{9}")
CHECKED = JsonSchema(
    json.dumps({"type": "integer", "minimum": 1000, "maximum": 9999, "not": {"multipleOf": 2}})
)


class RecordedRunner:
    """Notes each row's logits under the tokens that its block table leads to."""

    def __init__(self, runner):
        self.info, self._runner = runner.info, runner
        self.rows = []
        self._tokens = np.zeros((self.info.block_count, self.info.block_size), int)

    def forward(self, segments):
        for segment in segments:
            blocks, places = np.divmod(segment.start + np.arange(len(segment.tokens)), self.info.block_size)
            self._tokens[np.array(segment.blocks)[blocks], places] = segment.tokens
        contexts = [
            tuple(self._tokens[segment.blocks].ravel()[: segment.start + offset + 1].tolist())
            for segment in segments
            for offset in segment.logit_offsets
        ]
        hidden = self._runner.forward(segments)
        self.rows += zip(contexts, self._runner.logits(hidden, None).clone(), strict=True)
        return hidden

    def logits(self, hidden, masks):
        return self._runner.logits(hidden, masks)

    def assert_follows(self, model):
        context, expected = (), None
        # In this order a context follows one that it is a prefix of, if there is any.
        for tokens, logits in sorted(self.rows, key=lambda row: row[0], reverse=True):
            if context[: len(tokens)] != tokens:
                context, expected = tokens, reference_logits(model, tokens)
            torch.testing.assert_close(logits, expected[len(tokens) - 1], atol=1e-3, rtol=0)


def load(folder, **options):
    return loading.load_engine(EngineOptions(model=str(folder), device="cpu", **options))


@pytest.mark.parametrize("path", ["generic", "fused"])
@pytest.mark.parametrize("name", KINDS)
async def test_no_technique_changes_a_reply_and_every_row_has_the_reference_logits(
    name, path, tmp_path, monkeypatch
):
    model, tokenizer = save_tiny_model(name, tmp_path)
    choose, runners = loading._choose_runner, []

    def record(*arguments):
        runners.append(RecordedRunner(choose(*arguments)))
        assert runners[0].info.description.startswith(path)
        return runners[0]

    def ask(text):
        return Request(tokenizer.encode(SHARED + text), SamplingParams(seed=1), WORDS)

    monkeypatch.setattr(loading, "_choose_runner", record)
    limits = {"step_tokens": 24, "kv_cache_tokens": 112, "max_running": 4}
    async with load(tmp_path, dtype="float32", fused=path == "fused", **limits) as engine:
        requests = [ask(text) for text in ("one", "the second of them", "and the third and last")]
        alone = [
            (await generate(engine, replace(each, speculate=False, cache_salt=str(index)))).text
            for index, each in enumerate(requests)
        ]
        assert engine.totals.prefix_cache_hits == engine.totals.preemptions == 0

        nearly = [
            replace(each, prediction=text[:-4] + "gggg") for each, text in zip(requests, alone, strict=True)
        ]
        drafted = [await generate(engine, each) for each in (*nearly[:2], nearly[1])]
        assert [result.text for result in drafted] == [*alone[:2], alone[1]]
        assert drafted[-1].usage.cached_tokens > 0
        assert 0 < engine.totals.accepted_draft_tokens < engine.totals.draft_tokens

        crowd = [*nearly[1:], replace(requests[0], choices=2)]
        *neighbours, choices = await asyncio.gather(*(generate(engine, each) for each in crowd))
        assert [result.text for result in (choices[0], *neighbours)] == alone
        assert choices[1].text != choices[0].text
        assert engine.totals.preemptions > 0

        even_first = SamplingParams(
            temperature=0, logit_bias=dict(zip(tokenizer.encode("23"), (99, 50), strict=True))
        )
        checked = await generate(engine, replace(ask("checked"), sampling=even_first, constraint=CHECKED))
        assert int(checked.text) % 2 == 1
        assert engine.totals.grammar_retries > 0
    runners[0].assert_follows(model)


@pytest.mark.parametrize("fused", [False, True], ids=["generic", "fused"])
async def test_loading_leaves_the_process_alone_and_closing_frees_the_runner(tmp_path, monkeypatch, fused):
    def settings():
        loggers = [logging.getLogger(name) for name in ("", "transformers")]
        return (
            gc.get_freeze_count(),
            torch.is_grad_enabled(),
            [(each.level, [*each.handlers]) for each in loggers],
        )

    def watch(*arguments):
        runner = choose(*arguments)
        own = (
            part for part in vars(runner).values() if type(part).__module__.startswith(("formwork", "torch"))
        )
        parts.extend(weakref.ref(part) for part in (runner, *own) if part is not runner.info)
        return runner

    save_tiny_model("qwen3_5", tmp_path)
    choose, parts, before = loading._choose_runner, [], settings()
    monkeypatch.setattr(loading, "_choose_runner", watch)
    async with load(tmp_path, fused=fused, kv_cache_tokens=64) as engine:
        await generate(engine, Request([5, 6], max_tokens=2))
        assert settings() == before
    gc.collect()
    assert [part() for part in parts if part() is not None] == []


async def test_the_chat_template_and_sampling_defaults_come_from_where_the_options_say(tmp_path):
    save_tiny_model("llama", tmp_path)
    defaults = {"temperature": 0.6, "top_k": 20}
    (tmp_path / "generation_config.json").write_text(json.dumps(defaults | {"do_sample": True}))
    template = tmp_path / "own.jinja"
    template.write_bytes(b"\xef\xbb\xbfQ:\r\n{{ messages[0].content }}")
    options = {"fused": False, "kv_cache_tokens": 64}
    async with load(tmp_path, **options) as engine:
        assert engine.generation_config == {"top_k": 20}
    async with load(tmp_path, generation_config="off", **options) as engine:
        assert engine.generation_config == {}
    async with load(tmp_path, chat_template=str(template), generation_config="auto", **options) as engine:
        assert engine.generation_config == defaults
        assert engine.tokenizer.chat_template == "Q:\n{{ messages[0].content }}"


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (None, "No such file"),
        (b" \r\n", "is empty"),
        ("é".encode("utf-16"), "not in UTF-8"),
        (b"a\n{% if %}", "line 2"),
    ],
)
def test_a_chat_template_that_cannot_be_used_is_refused(tmp_path, content, fault):
    path = tmp_path / "own.jinja"
    if content:
        path.write_bytes(content)
    with pytest.raises(ModelRefused, match=rf"own\.jinja.*{fault}"):
        read_template(str(path))
