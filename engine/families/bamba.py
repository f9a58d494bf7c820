"""The Bamba model family: Mamba2 layers and attention."""

from formwork.engine.families.spec.family import ANY_VALUE, Family

FAMILY = Family("Bamba", ("bamba",), mixers={"BambaMixer": "mamba2"}, implied={"attn_rotary_emb": ANY_VALUE})
