"""The ways in which models write tool calls.

The native formats are those among xgrammar's structural tags whose arguments are one JSON object.
Formats that write each argument as raw text between tags can't carry every value that a schema
allows, so their models get the plain format.
"""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    """Calls are `opening`, then `before_name NAME before_arguments ARGUMENTS ending` each, then `closing`."""

    name: str
    trigger: str
    """The start of the first call's markup. In free text, it commits the model to a call."""
    before_name: str
    before_arguments: str
    ending: str
    separator: str | None
    """Between calls. None where a reply can hold just one."""
    opening: str = ""
    closing: str = ""
    before_answer: str = ""
    markers: tuple[str, ...] = ()
    """Parts of the markup that a tokenizer may have as special tokens."""
    signs: tuple[str, ...] = ()
    """What a prompt contains if its template writes this format, or asks for it."""

    @property
    def native(self) -> bool:
        """Whether the chat template itself shows the model its tools."""
        return bool(self.signs)

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """The text of calls, each a name and its arguments as JSON."""
        written = (
            self.before_name + name + self.before_arguments + arguments + self.ending
            for name, arguments in calls
        )
        return self.opening + (self.separator or "").join(written) + self.closing


PLAIN = ToolFormat(
    name="plain",
    trigger='{"tool":',
    before_name='{"tool": "',
    before_arguments='", "arguments": ',
    ending="}",
    separator="\n",
)

_DEEPSEEK_MARKERS = _CALLS_BEGIN, _CALL_BEGIN, _SEP, _CALL_END, _CALLS_END = tuple(
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)

# Where signs overlap, the more particular format comes first.
_NATIVE = (
    ToolFormat(
        name="qwen_3",
        trigger="<tool_call>",
        before_name='<tool_call>\n{"name": "',
        before_arguments='", "arguments": ',
        ending="}\n</tool_call>",
        separator="\n",
        markers=("<tool_call>", "</tool_call>"),
        signs=('<tool_call>\n{"name": ', '"arguments": '),
    ),
    ToolFormat(
        name="exaone",
        trigger="<tool_call>",
        before_name='<tool_call>{"name": "',
        before_arguments='", "arguments": ',
        ending="}</tool_call>",
        separator="\n",
        markers=("<tool_call>", "</tool_call>"),
        signs=('<tool_call>{"name": ', '"arguments": '),
    ),
    ToolFormat(
        name="llama",
        trigger='{"name":',
        before_name='{"name": "',
        before_arguments='", "parameters": ',
        ending="}",
        separator=None,
        signs=("<|start_header_id|>ipython", '"parameters": '),
    ),
    ToolFormat(
        name="deepseek_r1",
        trigger=_CALLS_BEGIN,
        opening=_CALLS_BEGIN,
        before_name=f"{_CALL_BEGIN}function{_SEP}",
        before_arguments="\n```json\n",
        ending=f"\n```{_CALL_END}",
        separator="\n",
        closing=_CALLS_END,
        markers=_DEEPSEEK_MARKERS,
        signs=(_CALLS_BEGIN, "```json"),
    ),
    ToolFormat(
        name="deepseek_v3_1",
        trigger=_CALLS_BEGIN,
        opening=_CALLS_BEGIN,
        before_name=_CALL_BEGIN,
        before_arguments=_SEP,
        ending=_CALL_END,
        separator="",
        closing=_CALLS_END,
        markers=_DEEPSEEK_MARKERS,
        signs=(_CALLS_BEGIN, _SEP),
    ),
)

FORMATS = {tool_format.name: tool_format for tool_format in (*_NATIVE, PLAIN)}


def choose_format(prompt: str) -> ToolFormat:
    """The format that a prompt with tools, a call and its result shows the model."""
    return next((native for native in _NATIVE if all(sign in prompt for sign in native.signs)), PLAIN)
