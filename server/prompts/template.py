"""Finds out how a chat template treats each kind of message.

Templates drop what they don't expect without a word, and their source is too varied to read. So each is tried
on small conversations, and messages are reshaped to what it was seen to keep.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, get_args

from jinja2 import TemplateError

from formwork.grammar.tools.formats import choose_format
from formwork.server.body import Json
from formwork.server.prompts import history, probes
from formwork.server.prompts.history import Reshape
from formwork.server.prompts.results import with_results_matched
from formwork.server.prompts.shaping import Shaping, ToolListing
from formwork.server.prompts.thinking import thinking_style

TEMPLATE_FAILURES = (TemplateError, TypeError, ValueError, AttributeError, LookupError, RecursionError)
"""The exceptions that a chat template may raise on input that it does not expect."""

_REPAIRS: tuple[tuple[Reshape, list[list[Json]]], ...] = (
    (history.without_system_role, [probes.FIRST_SYSTEM, probes.SYSTEM_WITH_TOOL_LOOP]),
    (history.with_one_system_turn, [probes.LATER_SYSTEMS]),
    (history.with_runs_joined, [probes.REPEATED_ROLES]),
    (history.with_user_first, [probes.ASSISTANT_FIRST, probes.CALL_FIRST, probes.ONLY_SYSTEM]),
    (history.with_one_call_a_turn, [probes.TWO_CALLS]),
    (history.with_text_before_calls, [probes.TEXT_BESIDE_CALL]),
    (history.with_turns_alternating, [probes.TEXT_BESIDE_CALL, probes.USER_AFTER_RESULT]),
)
"""The ways to reshape messages for a template, in order, each with the probes that show it to be needed."""


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.source: str = tokenizer.get_chat_template(tools=[]) if tokenizer.chat_template else ""
        self.shaping = self._find_shaping()
        render = partial(self._probe, self.shaping)
        self.thinking = thinking_style(
            self.source, tokenizer.added_tokens_encoder, partial(render, probes.QUESTION)
        )
        spaced = f"{render(probes.QUESTION)} {probes.ANSWERED[1]['content']}"
        self.before_answer = " " if render(probes.ANSWERED).startswith(spaced) else ""
        """The space that the chat template puts before an assistant's text, if any."""

    def render(self, messages: list[Json], tools: list[Json] | None, **options: Any) -> str:
        options = {"add_generation_prompt": True} | options
        return self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options)

    def default_system_prompt(self, shaping: Shaping, with_tools: bool, **options: Any) -> str:
        """Returns the system prompt that the chat template inserts where a conversation has none.

        That text may depend on the template's options, the tools and the date.
        """
        functions = [probes.TOOL] if with_tools and shaping.listing == "argument" else []
        given, default = (
            self._try(*shaping.arrange(conversation, functions), **options)
            for conversation in (probes.FIRST_SYSTEM, probes.QUESTION)
        )
        before, found, after = given.partition(probes.FIRST_SYSTEM[0]["content"])
        if found and default.startswith(before) and default.endswith(after):
            return default[len(before) : len(default) - len(after)].strip()
        return ""

    def _find_shaping(self) -> Shaping:
        basics = (
            Shaping(takes_only_parts, needs_tool_list, repairs=(history.with_reasoning_fields,) * needs_field)
            for takes_only_parts, needs_tool_list, needs_field in product((False, True), repeat=3)
        )
        shaping = next((each for each in basics if self._keeps(each, probes.ANSWERED)), Shaping())
        shaping = next(
            (each for each in self._native(shaping) if self._keeps(each, probes.TOOL_LOOP)), shaping
        )
        for repair, conversations in _REPAIRS:
            if not all(self._keeps(shaping, conversation) for conversation in conversations):
                shaping = replace(shaping, repairs=(*shaping.repairs, repair))
        return shaping

    def _native(self, basic: Shaping) -> Iterator[Shaping]:
        """Yields each way of passing tools and calls for which the chat template writes a known format."""
        loop = history.with_arguments_as_objects(with_results_matched(probes.TOOL_LOOP))
        writers: tuple[Reshape, ...] = (list, history.with_arguments_as_text)
        for listing, write_calls in product(get_args(ToolListing), writers):
            shaping = replace(basic, listing=listing, write_calls=write_calls)
            prompt = self._try(*shaping.arrange(write_calls(loop), [probes.TOOL]))
            # The note's own words must not be taken for the template's.
            tool_format = choose_format(
                self._try(*basic.arrange(write_calls(loop), [])) if listing == "note" else prompt
            )
            if tool_format.native and str(probes.TOOL["description"]) in prompt:
                yield replace(shaping, tool_format=tool_format)
                as_text = partial(history.with_calls_as_text, tool_format=tool_format)
                yield replace(shaping, tool_format=tool_format, write_calls=as_text)

    def _keeps(self, shaping: Shaping, conversation: list[Json]) -> bool:
        return probes.is_whole(conversation, self._probe(shaping, conversation))

    def _probe(self, shaping: Shaping, conversation: list[Json], **options: Any) -> str:
        functions = [probes.TOOL] if any("tool_calls" in message for message in conversation) else []
        return self._try(*shaping.apply(conversation, functions, None, lambda value: value), **options)

    def _try(self, messages: list[Json], tools: list[Json] | None, **options: Any) -> str:
        """Renders a probe conversation, or returns "" if the template refuses it or there is no template."""
        try:
            return self.render(messages, tools, **options)
        except TEMPLATE_FAILURES:
            return ""
