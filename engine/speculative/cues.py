"""The cues of speculative decoding: reasons for proposing a draft token, and their initial weights."""

Cue = str | tuple[str, int | bytes]
"""A reason for proposing a draft token: a name, perhaps with a level or with the shape of some text."""

MAX_WEIGHTS = 512
"""The most weights that the drafter learns for one tenant or JSON field, before it forgets them."""

PRIORS: dict[str, tuple[float, float]] = {
    "proposed": (-0.6, 0),
    "prediction": (0, 0.8),
    "preview": (2, 0),
    # In free text. A level is the length of the match, or that of `Followers`.
    "same text": (-1, 0.8),
    "one token": (-1, 0.45),
    "one token, second": (-1.5, 0.2),
    "three tokens": (0.5, 0.45),
    # Between values.
    "healing": (-0.4, 0.8),
    "same layout": (0, 0.1),
    "any layout": (1.1, 0.35),
    "any layout, second": (1.2, 0.1),
    "field's layout": (1.3, 0.45),
    "field's layout, second": (1.2, 0),
    # At a value's start.
    "named": (-0.3, 0),
    "named as before": (1.7, 0),
    "marked": (0.4, 0.25),
    "next word": (-0.2, 0),
    "next line": (-0.7, 0),
    "earlier": (-0.2, -0.2),
    "repeated as before": (1, 0),
    "first token": (0.7, 0.55),
    "first token, second": (0.7, 0),
    # Inside one. A level of copying or repeating is the log of the value's length.
    "copy expected": (0.3, 0.6),
    "copy found": (0.2, 0.65),
    "copy two words": (0.4, 0.4),
    "copy before digit": (1.1, 0),
    "copy before letter": (0.8, 0),
    "copy before sign": (0.7, 0),
    "copy before space": (0.2, 0),
    "copy before line": (-2.5, 0),
    "close before digit": (-1.1, 0),
    "close before letter": (-1.1, 0),
    "close before sign": (0.8, 0),
    "close before space": (1.8, 0),
    "close before line": (1.9, 0),
    "close with sign": (1.6, 0),
    "repeat": (-0.1, 0.6),
    "repeat as before": (1.4, 0.6),
    "close repeat": (-1.1, 0.5),
    "close repeat as before": (0.2, 0.2),
    "guide's draft": (1.5, 0),
    "word ahead": (0.6, 0.45),
    "two tokens": (1.4, 0.2),
    "same value": (0.5, 0.3),
    "same value, second": (-0.4, 0.3),
}
"""The initial weight of each reason for drafting a token: its log odds, and how much more a level.

Any other gives none.

Most of those for JSON were fitted to a small model's replies, and to the labels of five public sets.
"""


class Weights(dict[Cue, float]):
    def __missing__(self, cue: Cue) -> float:
        name, detail = (cue, 0) if isinstance(cue, str) else cue
        base, slope = PRIORS.get(name, (0, 0))
        if len(self) >= MAX_WEIGHTS:
            self.clear()
        weight = self[cue] = base + slope * detail if isinstance(detail, int) else base
        return weight
