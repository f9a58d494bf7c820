"""One grammar, in llguidance's Lark, for a reply's calls and the text before them.

Markup and arguments share a grammar so that a token such as `"}}` may span both.
"""

import re
from collections.abc import Mapping

from llguidance import regex_to_lark

from formwork.grammar.constraints import ToolCalls
from formwork.grammar.text.text import lark_literal
from formwork.grammar.tools.formats import FORMATS

MAX_CALLS = 16

_ANY_TEXT = "/(?s:.*)/"


def tool_lark(constraint: ToolCalls, schemas: Mapping[str, str], special: Mapping[str, int]) -> str:
    """`schemas` holds each tool's mask as JSON text, and `special` the markers that are special tokens."""
    form = FORMATS[constraint.format]

    def markup(text: str) -> str:
        parts = re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]
        return " ".join(f"<[{special[p]}]>" if p in special else lark_literal(p) for p in parts if p)

    more = ""
    if constraint.parallel and form.separator is not None:
        more = f"({markup(form.separator + form.before_name)} call){{0,{MAX_CALLS - 1}}}"
    after_trigger = (form.opening + form.before_name).removeprefix(form.trigger)
    rules = [f"calls: {markup(after_trigger)} call {more} {markup(form.closing)}"]
    if constraint.required or constraint.answer is not None:
        rules.append(f"start: {markup(form.trigger)} calls")
    elif form.trigger in special:
        spelled_out = regex_to_lark(f"(?s:.*){re.escape(form.trigger)}(?s:.*)")
        rules.append(f"start: TEXT? ({markup(form.trigger)} calls)?")
        rules.append(f"TEXT: {_ANY_TEXT} & ~/{spelled_out}/")
    else:
        rules.append(f"start: {_ANY_TEXT} | lead calls")
        rules.append(f"lead[lazy]: {_ANY_TEXT} {markup(form.trigger)}")
    options = [f"{markup(name + form.before_arguments)} arguments_{i}" for i, name in enumerate(schemas)]
    rules.append(f"call: ({' | '.join(options)}) {markup(form.ending)}")
    rules += [f"arguments_{index}: %json {schema}" for index, schema in enumerate(schemas.values())]
    return "\n".join(rules)
