"""GLM's tool-call format: the name, then a pair of tags for each argument. GLM-4.7 has no line breaks."""

from formwork.grammar.tools.arguments.tagged import TaggedSyntax
from formwork.grammar.tools.formats.format import ToolFormat


def _pairs(name: str, gap: str) -> ToolFormat:
    before_value = f"</arg_key>{gap}<arg_value>"
    return ToolFormat(
        name=name,
        trigger="<tool_call>",
        before_name="<tool_call>",
        before_arguments=gap,
        arguments=TaggedSyntax("<arg_key>", before_value, "</arg_value>", separator=gap),
        ending="</tool_call>",
        separator=gap,
        markers=tuple(f"<{end}{tag}>" for tag in ("tool_call", "arg_key", "arg_value") for end in ("", "/")),
        signs=("<tool_call>", before_value),
    )


FORMATS = (_pairs("glm_4_5", "\n"), _pairs("glm_4_7", ""))
