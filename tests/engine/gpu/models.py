import torch
from transformers import AutoConfig, AutoModelForCausalLM

from formwork.engine.gpu.fused.build import fused_body
from formwork.engine.gpu.fused.experts import fuse_experts
from formwork.engine.gpu.runner import TritonRunner
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.options import EngineOptions
from tests.engine.devices import KERNEL_DEVICE

OPTIONS = EngineOptions(step_tokens=32, kv_cache_tokens=256, max_running=4)


def tiny_model(model_type="llama", dtype=torch.float32, device=KERNEL_DEVICE, **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = AutoConfig.for_model(
        model_type, max_position_embeddings=512, initializer_range=0.1, **sizes | settings
    )
    return (
        AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager").to(device).eval()
    )


def fused_runner(model, **options):
    """Builds a fused runner without the start-up check, which would hide a fault by falling back."""
    decoder = PagedDecoder(model)
    fuse_experts(model)
    decoder.fused = fused_body(decoder)
    return TritonRunner(decoder, OPTIONS.model_copy(update=options))
