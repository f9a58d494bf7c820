"""The architectures that are read from GGUF, by their `general.architecture`."""

from formwork.engine.weights.gguf.families import gemma, gpt_oss, granite, lfm2, llama, phi, qwen

FAMILIES = {
    architecture: family
    for module in (llama, qwen, granite, gemma, lfm2, phi, gpt_oss)
    for architecture, family in module.FAMILIES.items()
}
