"""The tool-call format of gpt-oss: a message to a function on the commentary channel.

A reply's text starts after `<|channel|>`, which is forced when the thinking ends. A stop token ends the call.
"""

from formwork.grammar.tools.formats.format import ToolFormat

FORMATS = (
    ToolFormat(
        name="harmony",
        trigger="commentary",
        before_name="commentary to=functions.",
        before_arguments=" <|constrain|>json<|message|>",
        ending="",
        separator=None,
        before_answer="final<|message|>",
        markers=("<|constrain|>", "<|message|>"),
        signs=("to=functions.", "<|channel|>commentary", "<|call|>"),
    ),
)
