"""LFM2's tool-call format: a list of Python calls."""

from formwork.grammar.tools.arguments.literals import LiteralSyntax
from formwork.grammar.tools.formats.format import ToolFormat

FORMATS = (
    ToolFormat(
        name="lfm_2",
        trigger="<|tool_call_start|>",
        opening="<|tool_call_start|>[",
        before_name="",
        before_arguments="(",
        arguments=LiteralSyntax(assign="=", closer=")", space=" "),
        ending="",
        separator=", ",
        closing="]<|tool_call_end|>",
        markers=("<|tool_call_start|>", "<|tool_call_end|>"),
        signs=("<|im_start|>system\n", "List of tools: "),
    ),
)
