"""What the server did to a value, in words for a person."""

from formwork.grammar.protocols import Intervention

MAX_QUOTED = 80
"""The most characters of the model's text that are quoted in the explanation of a repair.

The intervention's `original` has all of them.
"""

_REASONS = {
    "rewritten": "The model wrote {}. The server put the same value in the schema's type and form.",
    "mismatch": "The model first wrote {}, which the schema doesn't allow, and then had to choose again.",
    "nulled": "The model was not set on copying this passage. The server put null for {}.",
    "loop_ended": "The model kept repeating itself here, so the server ended the repeats.",
    "closed": "The server ended this early, to fit the token limit.",
}


def reason_for(intervention: Intervention) -> str:
    original = intervention.original or ""
    shown = original if len(original) <= MAX_QUOTED else f"{original[:MAX_QUOTED]}…"
    return _REASONS[intervention.kind].format(f"“{shown}”" if shown else "something else")
