"""Gemma 4's tool-call format: an object with bare keys, and unescaped strings between special tokens."""

from formwork.grammar.tools.arguments.literals import LiteralSyntax
from formwork.grammar.tools.formats.format import ToolFormat

_QUOTE = '<|"|>'

FORMATS = (
    ToolFormat(
        name="gemma_4",
        trigger="<|tool_call>",
        before_name="<|tool_call>call:",
        before_arguments="{",
        arguments=LiteralSyntax(assign=":", closer="}", space="", raw_quote=_QUOTE),
        sorts_keys=True,
        ending="<tool_call|>",
        separator="",
        markers=("<|tool_call>", "<tool_call|>", _QUOTE),
        signs=("<|tool_call>call:", _QUOTE),
    ),
)
