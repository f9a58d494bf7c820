"""The tool-call format that the prompt teaches to a model with none of its own."""

from formwork.grammar.tools.formats.format import ToolFormat

PLAIN = ToolFormat(
    name="plain",
    trigger='{"tool":',
    before_name='{"tool": "',
    before_arguments='", "arguments": ',
    ending="}",
    separator="\n",
)
