"""One admitted request: reads the engine's events, times them, and has the route's translator write them."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from functools import partial

from formwork.engine.events import Delta, Event, Usage
from formwork.engine.request import Request
from formwork.server.api.translator import Translator
from formwork.server.body import Json
from formwork.server.errors import as_api_error
from formwork.server.evidence.recorder import EvidenceRecorder
from formwork.server.observability.logs import note
from formwork.server.observability.metrics import Metrics
from formwork.server.tuned.reply import TunedReply
from formwork.server.updates import ChoiceReader, Update

_MANY_TOKENS = 256
"""The most tokens whose logprobs are written on the event loop. More would stall it."""


class Generation:
    def __init__(
        self,
        translator: Translator,
        requests: list[Request],
        events: AsyncIterable[Event],
        metrics: Metrics,
        arrived: float,
    ) -> None:
        self.translator = translator
        self._events = events
        self._metrics = metrics
        self._arrived = arrived
        with_pieces = translator.body.token_origins or requests[0].sampling.logprobs is not None
        by_choice = [request for request in requests for _ in range(request.choices)]
        self._readers = [ChoiceReader(request, with_pieces) for request in by_choice]
        self.recorders: list[EvidenceRecorder] = []
        if translator.body.evidence:
            source_message = translator.source_message()
            self.recorders = [EvidenceRecorder(request, source_message) for request in by_choice]
        pieces, task = translator.context.engine.vocabulary.pieces, translator.tuned
        self._tuned = [TunedReply(task, pieces) for _ in by_choice] if task else []
        self._last_token_times: dict[int, float] = {}
        self._usages: list[Usage] = []
        """The token usage of each choice of the reply, in order. It is set once all choices have ended."""

    async def streamed(self) -> AsyncGenerator[list[Json], None]:
        """Yields a streamed reply's events, in batches that can be sent together.

        A failure is an event too.
        """
        yield self.translator.start()
        try:
            async for update in self._updates():
                yield self.translator.update(update)
            yield self.translator.end(self._usages)
        except Exception as error:
            failure = as_api_error(
                error, self.translator.field_names(), self.translator.context.engine.max_length
            )
            self._metrics.count_failure(failure.code)
            yield self.translator.fail(failure)

    async def whole(self) -> Json:
        choices = [Update(index) for index in range(len(self._readers))]
        async for update in self._updates():
            choices[update.choice].extend(update)
        if sum(map(_listed_tokens, choices)) > _MANY_TOKENS:
            return await asyncio.to_thread(self.translator.whole, choices, self._usages)
        return self.translator.whole(choices, self._usages)

    async def _updates(self) -> AsyncIterator[Update]:
        finishes = []
        async for event in self._events:
            update = self._readers[event.choice].read(event)
            if self.recorders:
                await self._record(event, update)
            if self._tuned:
                revise = partial(
                    self._tuned[event.choice].revise, update, self.translator.evidence.get(event.choice)
                )
                if update.finish and self.recorders:
                    await asyncio.to_thread(revise)
                else:
                    revise()
            if isinstance(event, Delta):
                self._time_tokens(event)
            else:
                finishes.append(event)
            yield update
        self._usages = [each.usage for each in sorted(finishes, key=lambda each: each.choice)]
        reason = "length" if any(each.reason == "length" for each in finishes) else "stop"
        self._metrics.count_success(reason, time.perf_counter() - self._arrived)
        note(
            prompt_tokens=sum(usage.prompt_tokens for usage in self._usages[:: self.translator.body.n]),
            completion_tokens=sum(usage.completion_tokens for usage in self._usages),
        )

    async def _record(self, event: Event, update: Update) -> None:
        recorder = self.recorders[event.choice]
        recorder.add(event, update.parts)
        if update.finish:
            items = await asyncio.to_thread(recorder.items)
            self.translator.evidence[event.choice] = self.translator.source.placed(items)

    def _time_tokens(self, delta: Delta) -> None:
        now = time.perf_counter()
        if not self._last_token_times:
            self._metrics.first_token.observe(now - self._arrived)
        elif delta.tokens and (last := self._last_token_times.get(delta.choice)):
            self._metrics.between_tokens.observe((now - last) / len(delta.tokens))
        self._last_token_times[delta.choice] = now


def _listed_tokens(choice: Update) -> int:
    return len(choice.pieces) + (len(choice.finished.prompt_logprobs) if choice.finished else 0)
