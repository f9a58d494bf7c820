"""The training rows as tokens, in the batches and the order in which they are learned."""

import random
from collections.abc import Iterator, Sequence
from itertools import chain, count
from statistics import fmean
from typing import NamedTuple

from formwork.engine.errors import ModelRefused, PromptTooLong
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import open_checkpoint
from formwork.server.extraction.records import ExtractionError
from formwork.server.prompts.prompter import Prompter
from formwork.server.tuned.adapter import prompt_tokens
from formwork.server.tuned.short_form import ShortForm
from formwork.server.tuning.rows import Row
from formwork.server.tuning.variations import Variations

PROMPT = "Extract."
"""A tuned adapter's system message. The labels teach it its task, so more words would only cost time."""
MAX_TOKENS = 8192
"""The most tokens of a training row's prompt and reply."""
_BATCH_TOKENS = 280
"""The tokens that a training batch aims for: just enough to keep a CPU busy, since more steps learn more."""
_MAX_BATCH = 8
_SORTED_BATCHES = 12
"""How many batches' worth of training rows are sorted by length together, which saves padding."""
_MARK = "\ufffc"


class Example(NamedTuple):
    """A tokenized training row: its prompt and its target reply."""

    place: str
    prompt: list[int]
    reply: list[int]

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.reply)


class Batches:
    """An endless iterable of tokenized training batches for one base model."""

    def __init__(self, model: str, rows: Sequence[Row], form: ShortForm, seed: int) -> None:
        checkpoint = open_checkpoint(EngineOptions(model=model))
        self._tokenizer, self._form, self._seed = checkpoint.tokenizer, form, seed
        if not self._tokenizer.chat_template:
            raise ModelRefused(f"{model} has no chat template. Tune a model for chat or instructions.")
        self._limit = min(MAX_TOKENS, getattr(checkpoint.config, "max_position_embeddings", MAX_TOKENS))
        self._prompter = Prompter(self._tokenizer, self._limit)
        self._end = self._end_of_turn()
        examples = [(row, self.example(row)) for row in rows]
        self.too_long = [row.place for row, example in examples if example is None]
        self._rows = [(row, example) for row, example in examples if example]
        if not self._rows:
            raise ExtractionError(f"every document has more than {self._limit} tokens, the limit for tuning")
        self._variations = Variations([row for row, _ in self._rows], form.schema)
        self._first_epoch = self._epoch(0)
        self.row_tokens = fmean(example.length for example in self._first_epoch)
        self.document_tokens = fmean(example.length for _, example in self._rows)
        """The mean token count of a training row before augmentation. `row_tokens` is the mean after it."""
        self.longest_reply = max(len(example.reply) for _, example in self._rows)
        self.size = min(max(round(_BATCH_TOKENS / self.row_tokens), 1), _MAX_BATCH)
        self.epoch_steps = -(-len(self._rows) // self.size)

    def __iter__(self) -> Iterator[list[Example]]:
        """Yields batches without end, and the same ones for one seed."""
        chance = random.Random(self._seed)
        for epoch in chain([self._first_epoch], map(self._epoch, count(1))):
            for first in range(0, len(epoch), self.size * _SORTED_BATCHES):
                examples = sorted(epoch[first:][: self.size * _SORTED_BATCHES], key=lambda each: each.length)
                batches = [
                    examples[start : start + self.size] for start in range(0, len(examples), self.size)
                ]
                yield from chance.sample(batches, len(batches))

    def typical(self) -> list[Example]:
        """Returns a training batch whose rows have about the mean length, for timing a step."""
        return sorted(self._first_epoch, key=lambda each: abs(each.length - self.row_tokens))[: self.size]

    def _epoch(self, number: int) -> list[Example]:
        """Returns an epoch's training examples, shuffled and augmented. The first epoch swaps no values."""
        chance, examples = random.Random(f"{self._seed} {number}"), []
        for row, whole in chance.sample(self._rows, len(self._rows)):
            varied = self._variations.vary(row, chance) if number else row
            examples.append(self.example(self._variations.shorten(varied, chance)) or whole)
        return examples

    def example(self, row: Row) -> Example | None:
        """Tokenizes a labelled row as a prompt and a target reply. Returns None if it is too long."""
        try:
            prompt = prompt_tokens(self._prompter, PROMPT, row.text)
        except PromptTooLong:
            return None
        written = self._form.write(row.record, row.text)
        reply = self._tokenizer.encode(written, add_special_tokens=False, split_special_tokens=True)
        example = Example(row.place, prompt, [*reply, self._end])
        return example if example.length <= self._limit else None

    def _end_of_turn(self) -> int:
        """Returns the chat template's end-of-turn token.

        PEFT's `generate` needs it after a record to stop.
        """
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
        tail = self._tokenizer.apply_chat_template(messages, tokenize=False).rpartition(_MARK)[2].strip()
        return [*self._tokenizer.encode(tail, add_special_tokens=False), self._tokenizer.eos_token_id][0]
