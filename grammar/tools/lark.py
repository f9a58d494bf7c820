"""One grammar, in llguidance's Lark, for a reply's calls and the text before them.

Markup and arguments share a grammar so that a token such as `"}}` may span both.
"""

import re
from collections.abc import Iterator, Mapping

from formwork.grammar.constraints import ToolCalls
from formwork.grammar.errors import GrammarError
from formwork.grammar.schema.lark import literal
from formwork.grammar.schema.plan import Plan
from formwork.grammar.tools.arguments.writers import ANY_TEXT, without
from formwork.grammar.tools.checker import about_tool
from formwork.grammar.tools.formats import FORMATS

MAX_CALLS = 16


class ToolLark:
    def __init__(self, constraint: ToolCalls, special: Mapping[str, int]) -> None:
        """Prepares a grammar for tool calls. `special` holds the format's markers that are special tokens."""
        self._constraint = constraint
        self._form = FORMATS[constraint.format]
        self._special = special
        self._marker = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")

    def text(self, plans: Mapping[str, Plan], answer: Plan | None) -> str:
        """Returns the Lark grammar for a reply's calls.

        It includes a JSON `answer` only if markup sets that apart.
        """
        return "\n".join([*self._start(answer), *self._calls(plans)])

    def _start(self, answer: Plan | None) -> Iterator[str]:
        constraint, form = self._constraint, self._form
        leads = " | ".join(self._join(each.opening + each.before_name) for each in form.variants)
        if form.before_answer and not constraint.required:
            yield f"start: ({leads}) call more | {self._join(form.before_answer)} answer"
            yield f"answer: {answer.lark() if answer else ANY_TEXT}"
        elif constraint.required or answer:
            yield f"start: ({leads}) call more"
        elif form.trigger is None:
            calls = (f"head_{index} arguments_{index} more" for index in range(len(constraint.tools)))
            yield f"start: {ANY_TEXT} | {' | '.join(calls)}"
            for index, tool in enumerate(constraint.tools):
                yield f"head_{index}[lazy]: {ANY_TEXT} {literal(form.first_head(tool))}"
        else:
            yield from self._text_then_calls(form.trigger)

    def _text_then_calls(self, trigger: str) -> Iterator[str]:
        # Spelled out in text, a special token would be read as the start of a call.
        special = self._marker.search(trigger)
        yield f"TEXT: {without(special[0]) if special else ANY_TEXT}"
        options = ["TEXT"]
        for index, form in enumerate(self._form.variants):
            assert form.trigger
            lead = (form.opening + form.before_name).lstrip()
            if marker := self._marker.search(form.trigger):
                yield f"LEAD_{index}: TEXT {self._join(lead[: marker.start()])}"
                options.append(f"LEAD_{index} {self._join(lead[marker.start() :])} call more")
            else:
                yield f"lead_{index}[lazy]: TEXT {literal(form.trigger)}"
                options.append(f"lead_{index} {self._join(lead.removeprefix(form.trigger))} call more")
        yield f"start: {' | '.join(options)}"

    def _calls(self, plans: Mapping[str, Plan]) -> Iterator[str]:
        form, tools = self._form, self._constraint.tools
        more = ""
        if self._constraint.parallel and form.separator is not None:
            more = f"({self._join(form.separator + form.before_name)} call){{0,{MAX_CALLS - 1}}}"
        yield f"more: {more} {self._join(form.closing)}"
        heads = (self._join(tool.name + form.before_arguments) for tool in tools)
        yield f"call: {' | '.join(f'{head} arguments_{index}' for index, head in enumerate(heads))}"
        for index, tool in enumerate(tools):
            try:
                arguments, rules = form.arguments.lark(tool, plans[tool.name], f"t{index}", self._markup)
            except GrammarError as error:
                raise about_tool(tool.name, error) from None
            yield f"arguments_{index}: object_{index} {self._join(form.ending)}"
            yield f"object_{index}: {arguments}"
            yield from rules

    def _markup(self, text: str) -> list[str]:
        parts = filter(None, self._marker.split(text))
        return [f"<[{self._special[part]}]>" if part in self._special else literal(part) for part in parts]

    def _join(self, text: str) -> str:
        return " ".join(self._markup(text)) or '""'
