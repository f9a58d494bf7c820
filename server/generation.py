"""One admitted request: reads the engine's events, times them, and has the route's translator write them."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator

from formwork.engine.events import Delta, Event, Usage
from formwork.engine.request import Request
from formwork.server.api.translator import Translator
from formwork.server.body import Json
from formwork.server.errors import as_api_error
from formwork.server.observability.logs import note
from formwork.server.observability.metrics import Metrics
from formwork.server.updates import ChoiceReader, Update

_MANY_PIECES = 256
"""Writing the logprobs of more tokens than this would stall the event loop."""


class Generation:
    def __init__(
        self,
        translator: Translator,
        request: Request,
        events: AsyncIterable[Event],
        metrics: Metrics,
        arrived: float,
    ) -> None:
        self.translator = translator
        self._events = events
        self._metrics = metrics
        self._arrived = arrived
        with_pieces = translator.body.token_origins or request.sampling.logprobs is not None
        self._readers = [ChoiceReader(request, with_pieces) for _ in range(request.choices)]
        self._last_token_times: dict[int, float] = {}
        self._usages: list[Usage] = []

    async def streamed(self) -> AsyncGenerator[list[Json], None]:
        """The reply's events, in batches that can be sent together. A failure is an event too."""
        yield self.translator.start()
        try:
            async for update in self._updates():
                yield self.translator.update(update)
            yield self.translator.end(self._usages)
        except Exception as error:
            failure = as_api_error(error, self.translator.spellings())
            self._metrics.count_failure(failure.code)
            yield self.translator.fail(failure)

    async def whole(self) -> Json:
        choices = [Update(index) for index in range(len(self._readers))]
        async for update in self._updates():
            choices[update.choice].extend(update)
        if sum(len(choice.pieces) for choice in choices) > _MANY_PIECES:
            return await asyncio.to_thread(self.translator.whole, choices, self._usages)
        return self.translator.whole(choices, self._usages)

    async def _updates(self) -> AsyncIterator[Update]:
        reasons = []
        async for event in self._events:
            update = self._readers[event.choice].read(event)
            if isinstance(event, Delta):
                self._time_tokens(event)
            else:
                self._usages.append(event.usage)
                reasons.append(event.reason)
            yield update
        reason = "length" if "length" in reasons else "stop"
        self._metrics.successes[reason].inc()
        self._metrics.latency.observe(time.perf_counter() - self._arrived)
        note(
            finish_reason=reason,
            prompt_tokens=self._usages[0].prompt_tokens,
            completion_tokens=sum(usage.completion_tokens for usage in self._usages),
        )

    def _time_tokens(self, delta: Delta) -> None:
        now = time.perf_counter()
        if not self._last_token_times:
            self._metrics.first_token.observe(now - self._arrived)
        elif delta.tokens and (last := self._last_token_times.get(delta.choice)):
            self._metrics.between_tokens.observe((now - last) / len(delta.tokens))
        self._last_token_times[delta.choice] = now
