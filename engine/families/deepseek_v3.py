"""DeepSeek V3 and R1: latent attention, and experts that are chosen in groups."""

from formwork.engine.families.spec.family import Family

FAMILY = Family(
    "DeepSeek V3",
    ("deepseek_v3",),
    implied={"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    tensor_parallel={},
)
