"""The tool-call format of Qwen3.5, Qwen3-Coder, Nemotron 3 and Seed-OSS: tags for function and parameters."""

from formwork.grammar.tools.arguments.tagged import TaggedSyntax
from formwork.grammar.tools.formats.format import ToolFormat


def _function_tags(name: str, tag: str, padding: str) -> ToolFormat:
    return ToolFormat(
        name=name,
        trigger=f"<{tag}>",
        before_name=f"<{tag}>\n<function=",
        before_arguments=">\n",
        arguments=TaggedSyntax("<parameter=", f">{padding}", f"{padding}</parameter>", separator="\n"),
        ending=f"</function>\n</{tag}>",
        separator="\n",
        markers=(f"<{tag}>", f"</{tag}>"),
        signs=(f"<{tag}>\n<function=", "<parameter="),
    )


FORMATS = (
    _function_tags("qwen_3_coder", "tool_call", "\n"),
    _function_tags("seed_oss", "seed:tool_call", ""),
)
