"""Makes an engine request for each option of each question, and turns their logprobs into answers.

An option's score is the logprob of the whole answer that names it. Models favour options for their
length, wording and place in the list, whatever the state. So each is also scored on an empty state, and
part of that score is subtracted.
"""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from formwork.engine.errors import PromptTooLong
from formwork.engine.events import Finish
from formwork.engine.request import Request, SamplingParams
from formwork.server.api.decisions.body import DecisionBody, Option, Question, as_text
from formwork.server.api.translator import Context
from formwork.server.body import Json
from formwork.server.prompts.prompter import Conversation
from formwork.server.tenants import end_user

EMPTY_STATE = "N/A"
PRIOR_WEIGHT = 0.5
"""The share of a model's bias for an option that is subtracted from the option's logprob.

The share is below 1, since "no" really is the right answer about an empty text.
"""
_ANSWER_START = '{"answer": "'


class _Scored(NamedTuple):
    """A multiple-choice question's prompt, and the tokens with which each option would answer it."""

    prompt: list[int]
    endings: list[list[int]]


class OptionLogprobs(NamedTuple):
    """The logprobs of one option of a multiple-choice question, with and without the text in question."""

    on_state: float
    prior: float
    """A multiple-choice option's logprob when the text in question is empty: the model's bias for it."""


class Decision:
    def __init__(self, body: DecisionBody, context: Context) -> None:
        self._body = body
        self._context = context
        self._answer_start = self._tokens("Answer.", _ANSWER_START)
        state = as_text(body.state)
        pairs = [self._prepare(question, state) for question in body.questions.values()]
        # Those on the state come first and together, while its prefix is in the cache.
        self._scored = [on_state for on_state, _ in pairs] + [on_nothing for _, on_nothing in pairs]

    def requests(self) -> Iterator[Request]:
        for prompt, endings in self._scored:
            for ending in endings:
                yield Request(
                    prompt + ending,
                    SamplingParams(logprobs=0),
                    max_tokens=0,
                    score_from=len(prompt),
                    adapter=self._context.adapter(self._body.model),
                    cache_salt=self._body.cache_salt,
                    user=end_user({"user": self._body.user}),
                )

    def logprobs(self, finishes: Sequence[Finish]) -> dict[str, dict[str, OptionLogprobs]]:
        """Returns the logprobs of each multiple-choice option, by question and option.

        `finishes` has the result of each engine request, in order.
        """
        sums = [sum(token.chosen for token in each.prompt_logprobs) for each in finishes]
        half = len(sums) // 2
        pairs = map(OptionLogprobs, sums[:half], sums[half:])
        return {
            name: {option.label: next(pairs) for option in question.options()}
            for name, question in self._body.questions.items()
        }

    def reply(self, finishes: Sequence[Finish]) -> Json:
        answers = {
            name: self._body.questions[name].answer(option_probabilities(options, PRIOR_WEIGHT))
            for name, options in self.logprobs(finishes).items()
        }
        usage = {
            "input_tokens": sum(each.usage.prompt_tokens - each.usage.cached_tokens for each in finishes),
            "output_tokens": 0,
        }
        return {"model": self._context.served_as(self._body.model), "answers": answers, "usage": usage}

    def _prepare(self, question: Question, state: str) -> tuple[_Scored, _Scored]:
        options = question.options()
        answers = [self._tokens("Answer.", f'{{"answer": {_quoted(each.label)}}}') for each in options]
        # An option's first token may swallow the opening quote.
        shared = _shared_length([self._answer_start, *answers])
        swallowed = len(self._answer_start) - shared
        endings = [answer[shared:] for answer in answers]
        asked = "\n".join([as_text(question.instructions), "Options:", *map(_listed, options)])

        def on(text: str) -> _Scored:
            message = f'<state>\n{text}\n</state>\n\n{asked}\n\nAnswer as {{"answer": OPTION}}.'
            prompt = self._tokens(message, _ANSWER_START)
            if (length := len(prompt) + max(map(len, endings))) >= self._context.engine.max_length:
                raise PromptTooLong(f"The state and one of the questions have {length} tokens.", "prompt")
            return _Scored(prompt[: len(prompt) - swallowed], endings)

        return on(state), on(EMPTY_STATE)

    def _tokens(self, message: str, answer: str) -> list[int]:
        conversation = Conversation([{"role": "user", "content": message}], prefill=answer)
        return self._context.prompter.render(conversation, "state").tokens


def _shared_length(sequences: list[list[int]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))))


def _quoted(label: str) -> str:
    return json.dumps(label, ensure_ascii=False)


def _listed(option: Option) -> str:
    return f"- {_quoted(option.label)}" + (f": {as_text(option.meaning)}" if option.meaning else "")


def option_probabilities(options: dict[str, OptionLogprobs], prior_weight: float) -> dict[str, float]:
    scores = {label: each.on_state - prior_weight * each.prior for label, each in options.items()}
    best = max(scores.values())
    weights = {label: math.exp(score - best) for label, score in scores.items()}
    total = sum(weights.values())
    return {label: weight / total for label, weight in weights.items()}
