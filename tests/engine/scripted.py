"""A runner with no model. It keeps tokens where KV would be, so a wrong block table changes its logits."""

import time
import zlib
from array import array
from functools import cache, partial

import numpy as np
import torch

from formwork.engine.engine import Engine
from formwork.engine.events import Delta, Finish
from formwork.engine.options import EngineOptions
from formwork.engine.protocols import RunnerInfo
from formwork.engine.sampling import create_sampler
from tests.model import MODEL, load_vocabulary


def encode(text):
    return load_vocabulary().tokenizer.encode(text, add_special_tokens=False).ids


def text_of(tokens):
    return load_vocabulary().text_of(tokens)


def says(reply, after="assistant\n"):
    """A script that writes `reply` behind the last `after`, then stops.

    `reply` is a string, or a function from the prompt's text to one. Once pushed off its text by a
    constraint, it closes whatever it can.
    """
    vocabulary = load_vocabulary()
    stop = vocabulary.stop_tokens[0]
    closers = [stop, *(encode(closer)[0] for closer in '}]",0')]

    def script(context):
        prompt, marker, written = text_of(context).rpartition(after.encode())
        wanted = (reply((prompt + marker).decode()) if callable(reply) else reply).encode()
        logits = np.zeros(vocabulary.size, np.float32)
        logits[closers] = np.arange(len(closers), 0, -1) + 20
        if wanted.startswith(written) and wanted != written:
            logits[_next_token(wanted, len(written))] = 50
        return logits

    return script


def _next_token(wanted, offset):
    pieces, end = load_vocabulary().pieces, 0
    for token in encode(wanted.decode()):
        end += len(pieces[token])
        if end > offset:
            break
    rest = wanted[offset:end]
    return _tokens_by_piece().get(rest) or _tokens_by_piece()[rest[:1]]


@cache
def _tokens_by_piece():
    return {piece: token for token, piece in enumerate(load_vocabulary().pieces)}


def babbles(words):
    """A script whose odds over the tokens of `words` and the stop token depend on the whole context."""
    vocabulary = load_vocabulary()
    tokens = sorted({*(token for word in words for token in encode(word)), *vocabulary.stop_tokens})

    def script(context):
        logits = np.full(vocabulary.size, -20, np.float32)
        habit = np.random.default_rng(context[-1]).normal(0, 3, len(tokens))
        whim = np.random.default_rng(zlib.crc32(array("i", context))).normal(0, 1, len(tokens))
        logits[tokens] = habit + whim
        return logits

    return script


class ScriptedRunner:
    def __init__(self, script, seconds_a_pass=0.0, **info):
        defaults = {"max_context": 4096, "block_size": 4, "block_count": 4096, "step_tokens": 256}
        self.info = RunnerInfo("scripted", load_vocabulary().size, **defaults | {"max_logit_rows": 64} | info)
        self.script = script
        self.seconds_a_pass = seconds_a_pass
        self.passes = []
        self.before_pass = lambda segments: None
        self.replayed = 0
        counts = [self.info.block_count, *(spec.block_count for spec in self.info.windows)]
        self._caches = [np.full((count, self.info.block_size), -1) for count in counts]
        self._states, self._rings = {}, {}

    def forward(self, segments):
        self.before_pass(segments)
        assert sum(len(segment.tokens) for segment in segments) <= self.info.step_tokens
        assert sum(len(segment.logit_offsets) for segment in segments) <= self.info.max_logit_rows
        self.passes.append(segments)
        time.sleep(self.seconds_a_pass)
        size = self.info.block_size
        for segment in segments:
            for pool, blocks in zip(self._caches, (segment.blocks, *segment.window_blocks), strict=True):
                for position, token in enumerate(segment.tokens, segment.start):
                    pool[blocks[position // size], position % size] = token
        contexts = [self._caches[0][segment.blocks].ravel()[: segment.end].tolist() for segment in segments]
        for segment, context in zip(segments, contexts, strict=True):
            self._check_windows(segment, context)
        if self.info.recurrent:
            self._run_recurrence(segments, contexts)
        return [
            context[: segment.start + offset + 1]
            for segment, context in zip(segments, contexts, strict=True)
            for offset in segment.logit_offsets
        ]

    def _check_windows(self, segment, context):
        for spec, pool, blocks in zip(
            self.info.windows, self._caches[1:], segment.window_blocks, strict=True
        ):
            first = max(segment.start - spec.window + 1, 0)
            assert pool[blocks].ravel()[first : len(context)].tolist() == context[first:]

    def _run_recurrence(self, segments, contexts):
        """Simulates a recurrent layer, whose state is the list of the tokens that it stands for."""
        spec = self.info.recurrent
        touched = [{segment.state.source, *(slot for _, slot in segment.state.saves)} for segment in segments]
        for segment, context in zip(segments, contexts, strict=True):
            plan, length = segment.state, spec.ring_tokens
            state = [] if plan.source is None else self._states[plan.source]
            replay = [self._rings[plan.ring, p % length] for p in range(plan.position, segment.start)]
            assert state + replay + segment.tokens == context
            assert len(context) - plan.keep_from <= length and plan.ring < spec.ring_count
            self.replayed += len(replay)
            for position, slot in plan.saves:
                assert plan.position <= position <= len(context) and slot < spec.slot_count
                assert sum(slot in slots for slots in touched) == 1
                self._states[slot] = context[:position]
            for position in range(max(plan.keep_from, segment.start), len(context)):
                self._rings[plan.ring, position % length] = context[position]

    def logits(self, hidden, masks):
        return torch.from_numpy(np.stack([self.script(context) for context in hidden]))


class OverlapRunner(ScriptedRunner):
    """A scripted runner that takes placeholder tokens, as a GPU's runner does."""

    placeholders = 0

    def forward_after(self, segments, sampled):
        def filled(token):
            self.placeholders += token < 0
            return token if token >= 0 else max(int(sampled[~token]), 0)

        return self.forward([each._replace(tokens=list(map(filled, each.tokens))) for each in segments])


@cache
def load_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)


def scripted_engine(runner, tokenizer=None, **options):
    """An engine over a `ScriptedRunner`, or over a bare script. Use it within `async with`."""
    runner = runner if isinstance(runner, ScriptedRunner) else ScriptedRunner(runner)
    vocabulary = load_vocabulary()
    sampler = partial(create_sampler, "torch", torch.device("cpu"), vocabulary.size)
    settings = EngineOptions(model=MODEL, **options)
    return Engine(runner, sampler, tokenizer or load_tokenizer(), vocabulary, settings)


class Result:
    """One choice's events, folded."""

    def __init__(self, events):
        deltas = [event for event in events if isinstance(event, Delta)]
        (finish,) = [event for event in events if isinstance(event, Finish)]
        self.deltas = deltas
        self.text = "".join(delta.text for delta in deltas if delta.channel == "content")
        self.reasoning = "".join(delta.text for delta in deltas if delta.channel == "reasoning")
        self.tokens = [token for delta in deltas for token in delta.tokens]
        self.ids = [token.id for token in self.tokens]
        self.reason = finish.reason
        self.usage = finish.usage
        self.finish = finish


async def generate(engine, request):
    """Runs a request, and returns its `Result`, or a list of them if it has several choices."""
    events = [event async for event in await engine.submit(request)]
    results = [Result([e for e in events if e.choice == choice]) for choice in range(request.choices)]
    return results if request.choices > 1 else results[0]


def believes(replies):
    """A script that gives each of these whole replies its probability, and almost none to any other."""
    scripts = {reply: says(reply) for reply in replies}

    def script(context):
        written = text_of(context).rpartition(b"assistant\n")[2]
        live = [reply for reply in replies if reply.encode().startswith(written)]
        odds = np.exp(says("")(context) - 50)
        for reply in live:
            odds[scripts[reply](context).argmax()] += replies[reply]
        return np.log(odds)

    return script
