"""How a model marks its thinking, found out from its chat template, and how a request steers it."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from formwork.engine.thinking import Thinking
from formwork.server.body import Json

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

EFFORT_BUDGETS: dict[Effort, int] = {"minimal": 256, "low": 1024, "medium": 4096, "high": 16384}
"""The thinking budget in tokens for each effort, where a template takes none.

Higher efforts have no limit.
"""
_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_USUAL_EFFORTS = ("low", "medium", "high")
"""The reasoning efforts assumed for a template that copies its effort into the prompt and lists none."""


@dataclass(frozen=True)
class ThinkingWish:
    """What a request asks of the model's thinking. A None leaves it to the template and the model."""

    enabled: bool | None = None
    effort: Effort | None = None
    budget: int | None = None


class Markers(NamedTuple):
    start: str
    end: str
    token: str
    """The first token of the marker that opens a thinking block."""
    gap: str = ""
    """Markup that must follow the end of a thinking block.

    A model that has such markup always writes a block, even an empty one.
    """
    after_gap: str = ""
    """Markup that follows `gap` after a thinking block. Where there are tools, their format writes it."""


_MARKERS = (
    Markers("<think>", "</think>", "<think>"),
    Markers("<seed:think>", "</seed:think>", "<seed:think>"),
    Markers("[THINK]", "[/THINK]", "[THINK]"),
    Markers("<|channel>thought\n", "<channel|>", "<|channel>"),
    Markers(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|channel|>",
        gap="<|start|>assistant<|channel|>",
        after_gap="final<|message|>",
    ),
)


@dataclass(frozen=True)
class ThinkingStyle:
    markers: Markers
    source: str
    """The chat template's source text."""
    opening: str
    """The marker that opens a thinking block, with the whitespace that the template puts around it."""
    gap: str
    by_default: bool
    """Whether the model thinks unless told not to, and writes the opening marker itself."""
    has_switch: bool
    """Whether the chat template can turn thinking on and off. If not, no thinking block is opened."""
    has_token: bool
    efforts: tuple[Effort, ...]
    """The reasoning efforts that the chat template takes."""

    def options(self, wish: ThinkingWish) -> Json:
        """Converts a request's wish about thinking to the options that the chat template reads."""
        options: Json = {}
        if wish.enabled is not None:
            options = {"enable_thinking": wish.enabled, "thinking": wish.enabled}
        effort = "none" if wish.enabled is False else wish.effort
        if effort and self.efforts:
            options["reasoning_effort"] = _nearest(effort, self.efforts)
        budget = 0 if wish.enabled is False else self._budget(wish)
        if budget is not None and "thinking_budget" in self.source:
            options["thinking_budget"] = budget
        return options

    def begin(self, prompt: str, wish: ThinkingWish, with_tools: bool) -> tuple[str, Thinking | None]:
        """Appends the markers that open or close the thinking block to a prompt, as the request needs.

        Also returns the block's markers and budget for the engine, or None if no thinking can follow.
        """
        markers, tail = self.markers, prompt.rstrip()
        gap = self.gap + ("" if with_tools else markers.after_gap)
        thinking = Thinking(markers.end, self._budget(wish), gap)
        if tail.endswith(markers.end):
            return prompt, None
        if not tail.endswith(markers.start.rstrip()):
            thinks = self.by_default if wish.enabled is None else wish.enabled and self.has_switch
            if not (thinks or markers.gap):
                # The model may still open a block. If thinking is off, that is closed at once.
                optional = replace(thinking, start=markers.start)
                optional = replace(optional, budget=0) if wish.enabled is False else optional
                return prompt, optional if self.has_token else None
            prompt += self.opening
        return (prompt + markers.end + gap, None) if wish.enabled is False else (prompt, thinking)

    def is_expected(self, prompt: str, thinking: Thinking | None) -> bool:
        """Whether the model will think: the prompt has opened the block, or shows the model how to."""
        return thinking is not None and thinking.budget != 0 and thinking.start.rstrip() in prompt

    def _budget(self, wish: ThinkingWish) -> int | None:
        if wish.budget is not None or wish.effort is None or set(self.efforts) - {"none"}:
            return wish.budget
        return EFFORT_BUDGETS.get(wish.effort)


def thinking_style(source: str, tokens: Container[str], render: Callable[..., str]) -> ThinkingStyle | None:
    """Finds out how a model marks its thinking, or returns None if it doesn't think.

    `render` gives the text of a short conversation under the template options that it is passed.
    """
    for markers in _MARKERS:
        start, end = markers.start.rstrip(), markers.end
        if start not in source and (markers.gap or end not in source):
            continue
        off, on = (render(enable_thinking=enabled, thinking=enabled) for enabled in (False, True))
        closes, has_token = off.rstrip().endswith(end), markers.token in tokens
        if not (closes or has_token or on.rstrip().endswith(start)):
            continue
        opening, gap = markers.start, markers.gap
        if closes:
            block, _, gap = off.rpartition(end)
            before, found, inside = block.rpartition(markers.start)
            if found and not inside.strip():
                lead = before[len(before.rstrip()) :] if on == on.rstrip() else ""
                opening = lead + markers.start + inside[:1]
        by_default = closes and not render().rstrip().endswith((start, end))
        return ThinkingStyle(
            markers, source, opening, gap, by_default, on != off, has_token, _efforts(source, render)
        )
    return None


def _efforts(source: str, render: Callable[..., str]) -> tuple[Effort, ...]:
    if "reasoning_effort" not in source:
        return ()
    return tuple(
        effort
        for effort in _EFFORTS
        if effort in _USUAL_EFFORTS or f"'{effort}'" in source or f'"{effort}"' in source
        if render(reasoning_effort=effort, enable_thinking=effort != "none", thinking=effort != "none")
    )


def _nearest(effort: Effort, known: tuple[Effort, ...]) -> Effort:
    """Returns the known effort nearest to the wanted one. A tie goes to the higher, and `none` comes last."""
    place = _EFFORTS.index
    return min(
        known, key=lambda each: (each == "none" != effort, abs(place(each) - place(effort)), -place(each))
    )
