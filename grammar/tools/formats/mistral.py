"""Mistral's tool-call formats: a token before each call from tokenizer 11 on, and a JSON list before that."""

from formwork.grammar.tools.formats.format import ToolFormat, json_list

_CALLS = "[TOOL_CALLS]"

FORMATS = (
    ToolFormat(
        name="mistral",
        trigger=_CALLS,
        before_name=_CALLS,
        before_arguments="[ARGS]",
        ending="",
        separator="",
        markers=(_CALLS, "[ARGS]"),
        signs=(_CALLS, "[ARGS]"),
    ),
    json_list("mistral_nemo", _CALLS, signs=(f"{_CALLS}[",)),
    json_list("mistral_7b", _CALLS, signs=(f"{_CALLS} [",), gap=" "),
)
