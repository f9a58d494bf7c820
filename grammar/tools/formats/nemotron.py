"""The tool-call format of Nemotron Nano 2 and Nemotron H: a JSON list between tags."""

from formwork.grammar.tools.formats.format import json_list

FORMATS = (json_list("nemotron", "<TOOLCALL>", signs=('<TOOLCALL>[{"name": ',), end="</TOOLCALL>"),)
