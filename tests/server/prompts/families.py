"""Each family's reply to a question, as it writes it, and a scripted model over any tokenizer."""

import json
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from formwork.engine.engine import Engine
from formwork.engine.options import EngineOptions
from formwork.engine.sampling import create_sampler
from formwork.grammar.vocabulary import Vocabulary
from tests.engine.scripted import ScriptedRunner, load_tokenizer
from tests.server.harness import serving
from tests.server.scripting import CITY, WEATHER, Scripted, events_of, json_format

THOUGHT, ANSWER = "They ask {where}.", '{"city": "Oslo"}'


class Family(NamedTuple):
    tool_format: str
    call: str
    """The family's own text for a call of `weather` for Oslo."""
    thinking: str = ""
    """What the model writes of its thinking, after the prompt that the server makes. `{}` is the thought."""
    before_answer: str = ""
    markers: tuple[str, ...] = ()
    """Tokens to add to a vocabulary that is not the family's own."""


QWEN_3_5 = Family(
    "qwen_3_coder",
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>",
    "{}\n</think>\n\n",
)
GEMMA_4 = Family(
    "gemma_4",
    '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>',
    "{}\n<channel|>",
    markers=("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
)
GPT_OSS = Family(
    "harmony",
    f"commentary to=functions.weather <|constrain|>json<|message|>{ANSWER}",
    "{}<|end|><|start|>assistant<|channel|>",
    "final<|message|>",
    ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"),
)
MINISTRAL = Family(
    "mistral",
    f"[TOOL_CALLS]weather[ARGS]{ANSWER}",
    "[THINK]{}[/THINK]",
    markers=("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"),
)
PHI_4 = Family(
    "phi_4",
    f'<|tool_call|>[{{"name": "weather", "arguments": {ANSWER}}}]<|/tool_call|>',
    markers=("<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>"),
)


def with_markers(markers):
    """The test model's tokenizer, with more special tokens."""
    backend = Tokenizer.from_str(load_tokenizer().backend_tokenizer.to_str())
    backend.add_special_tokens([AddedToken(marker, normalized=False) for marker in markers])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<|im_start|>", eos_token="<|im_end|>")


class Speaker(Scripted):
    """A server whose model writes one text after any prompt, with the longest legal tokens."""

    def __init__(self, served, runner, vocabulary):
        super().__init__(served, runner)
        self._vocabulary = vocabulary
        self._tokens = {piece: token for token, piece in enumerate(vocabulary.pieces)}

    @property
    def prompt(self):
        return self._vocabulary.text_of(self.requests[-1].prompt).decode()

    def say(self, reply):
        def script(context):
            written = self._vocabulary.text_of(context[len(self.requests[-1].prompt) :])
            if not reply.startswith(" "):  # A first forced run has SentencePiece's space.
                written = written.removeprefix(b" ")
            rest = reply.encode()[len(written) :] if reply.encode().startswith(written) else b""
            logits = np.zeros(self._vocabulary.size, np.float32)
            logits[self._vocabulary.stop_tokens[0]] = 20
            for length in range(1, min(len(rest), 40) + 1):
                if rest[:length] in self._tokens:
                    logits[self._tokens[rest[:length]]] = 20 + length
            return logits

        self.runner.script = script

    def reply(self, **body):
        """The reasoning, the content and the calls, which must be the same when streamed."""
        message = self.choice(**body)["message"]
        deltas = [event["choices"][0]["delta"] for event in events_of(self.chat(**body, stream=True))]
        for key in ("reasoning_content", "content"):
            assert "".join(delta.get(key, "") for delta in deltas) == (message.get(key) or "")
        calls = [call["function"] for call in message.get("tool_calls", ())]
        streamed = (call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ()))
        assert "".join(streamed) == "".join(call["arguments"] for call in calls)
        made = [(call["name"], json.loads(call["arguments"])) for call in calls]
        return message.get("reasoning_content"), message["content"], made


@contextmanager
def speaking(tokenizer, template):
    tokenizer.chat_template = template
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    runner = ScriptedRunner(None)
    runner.info = replace(runner.info, vocab_size=vocabulary.size)
    sampler = partial(create_sampler, "torch", torch.device("cpu"), vocabulary.size)
    with serving(Engine(runner, sampler, tokenizer, vocabulary, EngineOptions())) as served:
        yield Speaker(served, runner, vocabulary)


def assert_speaks_its_format(server, family):
    thinking, thought = family.thinking.format(THOUGHT), THOUGHT if family.thinking else None
    ask = {"enable_thinking": True, "max_tokens": 100}
    server.say(f"{thinking}{family.before_answer}In Oslo.")
    assert server.reply(**ask) == server.reply(**ask, tools=[WEATHER]) == (thought, "In Oslo.", [])
    server.say(f"{thinking}{family.before_answer}{ANSWER}")
    for tools in ([], [WEATHER]):
        assert server.reply(**ask, tools=tools, response_format=json_format(CITY)) == (thought, ANSWER, [])
    server.say(thinking + family.call)
    for more in ({}, {"tool_choice": "required"}, {"response_format": json_format(CITY)}):
        assert server.reply(**ask, tools=[WEATHER], **more) == (
            thought,
            None,
            [("weather", {"city": "Oslo"})],
        )
    assert server.requests[-1].constraint.format == family.tool_format
