"""DeepSeek's tool-call formats: JSON between special tokens up to V3.1, and its own tags from V3.2."""

from formwork.grammar.tools.arguments.tagged import TaggedSyntax
from formwork.grammar.tools.formats.format import ToolFormat

_MARKERS = _CALLS_BEGIN, _CALL_BEGIN, _SEP, _CALL_END, _CALLS_END = tuple(
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)
_DSML = "\uff5cDSML\uff5c"


def _dsml(name: str, block: str) -> ToolFormat:
    return ToolFormat(
        name=name,
        trigger=f"<{_DSML}",
        opening=f"\n\n<{_DSML}{block}>\n",
        before_name=f'<{_DSML}invoke name="',
        before_arguments='">\n',
        arguments=TaggedSyntax(
            before_key=f'<{_DSML}parameter name="',
            before_value='" string="true">',
            before_literal='" string="false">',
            after_value=f"</{_DSML}parameter>",
            separator="\n",
        ),
        ending=f"</{_DSML}invoke>",
        separator="\n",
        closing=f"\n</{_DSML}{block}>",
        markers=(_DSML,),
        signs=(f"<{_DSML}{block}>",),
    )


FORMATS = (
    ToolFormat(
        name="deepseek_r1",
        trigger=_CALLS_BEGIN,
        opening=_CALLS_BEGIN,
        before_name=f"{_CALL_BEGIN}function{_SEP}",
        before_arguments="\n```json\n",
        ending=f"\n```{_CALL_END}",
        separator="\n",
        closing=_CALLS_END,
        markers=_MARKERS,
        signs=(_CALLS_BEGIN, "```json"),
    ),
    ToolFormat(
        name="deepseek_v3_1",
        trigger=_CALLS_BEGIN,
        opening=_CALLS_BEGIN,
        before_name=_CALL_BEGIN,
        before_arguments=_SEP,
        ending=_CALL_END,
        separator="",
        closing=_CALLS_END,
        markers=_MARKERS,
        signs=(_CALLS_BEGIN, _SEP),
    ),
    _dsml("deepseek_v3_2", "function_calls"),
    _dsml("deepseek_v4", "tool_calls"),
)
