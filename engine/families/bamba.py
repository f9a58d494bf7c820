"""Bamba: Mamba2 layers and attention."""

from formwork.engine.families.spec.family import Family

FAMILY = Family("Bamba", ("bamba",), mixers={"BambaMixer": "mamba2"})
