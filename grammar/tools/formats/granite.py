"""Granite 3: a JSON list after a special token."""

from formwork.grammar.tools.formats.format import json_list

FORMATS = (json_list("granite_3", "<|tool_call|>", signs=("<|start_of_role|>", "<|tool_call|>")),)
