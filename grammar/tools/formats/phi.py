"""Phi-4-mini's tool-call format: a JSON list between special tokens."""

from formwork.grammar.tools.formats.format import json_list

FORMATS = (json_list("phi_4", "<|tool_call|>", signs=("<|tool|>", "<|/tool|>"), end="<|/tool_call|>"),)
