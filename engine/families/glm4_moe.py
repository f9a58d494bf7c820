"""GLM-4.5 to 4.7, whose experts are chosen in groups."""

from formwork.engine.families.spec.family import Family

FAMILY = Family(
    "GLM-4.5",
    ("glm4_moe",),
    implied={"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    tensor_parallel={},
)
