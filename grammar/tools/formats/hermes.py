"""The tool-call format of Hermes, Qwen2.5, Qwen3, Granite 4, SmolLM3 and EXAONE: JSON between tags."""

from formwork.grammar.tools.formats.format import ToolFormat


def _between_tags(name: str, gap: str) -> ToolFormat:
    return ToolFormat(
        name=name,
        trigger="<tool_call>",
        before_name=f'<tool_call>{gap}{{"name": "',
        before_arguments='", "arguments": ',
        ending=f"}}{gap}</tool_call>",
        separator="\n",
        markers=("<tool_call>", "</tool_call>"),
        signs=(f'<tool_call>{gap}{{"name": ', '"arguments": '),
    )


FORMATS = (_between_tags("qwen_3", "\n"), _between_tags("exaone", ""))
