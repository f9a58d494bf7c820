"""Granite 3's tool-call format: a JSON list after a special token, or in Granite 3.1 after a plain tag."""

from dataclasses import replace

from formwork.grammar.tools.formats.format import json_list

_LIST = json_list("granite_3", "<|tool_call|>", signs=("<|start_of_role|>", "<|tool_call|>"))

FORMATS = (replace(_LIST, other_trigger="<tool_call>"),)
