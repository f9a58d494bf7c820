"""The Seed-OSS model family."""

from formwork.engine.families.spec.family import Family

FAMILY = Family("Seed-OSS", ("seed_oss",), tensor_parallel={})
