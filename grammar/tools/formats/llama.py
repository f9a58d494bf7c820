"""Llama 3's tool-call format: one bare JSON object."""

from formwork.grammar.tools.formats.format import ToolFormat

FORMATS = (
    ToolFormat(
        name="llama",
        trigger=None,
        before_name='{"name": "',
        before_arguments='", "parameters": ',
        ending="}",
        separator=None,
        signs=("<|start_header_id|>ipython", '"parameters": '),
    ),
)
