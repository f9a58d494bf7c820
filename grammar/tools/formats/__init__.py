"""The ways in which models write tool calls: one module for each family."""

from formwork.grammar.tools.formats import (
    deepseek,
    gemma,
    glm,
    granite,
    harmony,
    hermes,
    lfm,
    llama,
    mistral,
    nemotron,
    phi,
    qwen_coder,
)
from formwork.grammar.tools.formats.format import ToolFormat
from formwork.grammar.tools.formats.plain import PLAIN

__all__ = ["FORMATS", "PLAIN", "ToolFormat", "choose_format"]

# Where signs overlap, the more particular format comes first.
_FAMILIES = (qwen_coder, glm, hermes, llama, deepseek, gemma, harmony, mistral, lfm, phi, granite, nemotron)
_NATIVE = [native for family in _FAMILIES for native in family.FORMATS]

FORMATS = {tool_format.name: tool_format for tool_format in (*_NATIVE, PLAIN)}


def choose_format(prompt: str) -> ToolFormat:
    """Picks the tool format that a rendered prompt with tools, a call and its result shows."""
    return next((native for native in _NATIVE if all(sign in prompt for sign in native.signs)), PLAIN)
