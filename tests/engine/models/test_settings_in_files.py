"""What a checkpoint's files say is honoured or refused, and never ignored."""

import json

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from formwork.engine.errors import ModelRefused
from formwork.engine.loading import load_engine
from formwork.engine.models.device import choose_dtype
from formwork.engine.models.generation import sampling_defaults, suppressed_tokens
from formwork.engine.models.support import check_supported
from formwork.engine.options import EngineOptions
from formwork.engine.request import Request, SamplingParams
from tests.engine.models.saved import save_tiny_model
from tests.engine.models.tiny import YARN_ROPE, tiny_config
from tests.engine.scripted import generate
from tests.engine.weights.gguf_files import VOCABULARY, random_llama, write_gguf
from tests.engine.weights.models import opened


def check_config(folder, name, ignored=(), **keys):
    """Checks a config in a folder without weights, so a refusal must come before any are needed."""
    config = json.loads(tiny_config(name).to_json_string())
    config.get("text_config", config).update(keys)
    (folder / "config.json").write_text(json.dumps(config))
    check_supported(opened(folder), ignored)


def open_gguf(folder, metadata, matrix_type=Type.F32):
    architecture, usual, tensors = random_llama()
    return opened(write_gguf(folder / "model.gguf", architecture, usual | metadata, tensors, matrix_type))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "attn_logit_softcapping", 50.0),
        ("llama", "rope_interleaved", True),
        ("llama", "partial_rotary_factor", 0.5),
        ("llama", "embedding_multiplier", 12),
        ("llama", "position_embedding_type", "alibi"),
        ("llama", "num_recurrences", 4),
        ("llama", "token_shift", True),
        ("qwen3", "mixer", "hyena"),
        ("lfm2", "use_pos_enc", False),
        ("mistral", "use_qk_norm", True),
        ("qwen2", "dual_chunk_attention_config", {"chunk_size": 64}),
        ("qwen3_moe", "scoring_func", "sigmoid"),
        ("qwen3_5_vl", "attn_output_gate", False),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("lfm2", "block_norm_eps", 0.1),
        ("granite4", "normalization_function", "layernorm"),
    ],
)
def test_a_key_that_transformers_would_ignore_is_refused(tmp_path, name, key, value):
    with pytest.raises(ModelRefused, match=f"sets .*{key} to .*, which is not implemented"):
        check_config(tmp_path, name, **{key: value})


def test_rope_scaling_beside_the_text_config_is_refused(tmp_path):
    config = json.loads(tiny_config("qwen3_vl").to_json_string())
    linear = {"rope_type": "linear", "factor": 4.0}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_parameters": linear}))
    with pytest.raises(ModelRefused, match="rope_scaling, outside its text_config"):
        check_supported(opened(tmp_path))
    config["text_config"]["rope_parameters"] |= linear
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_parameters": linear}))
    check_supported(opened(tmp_path))


def test_a_refusal_names_every_key_and_the_flags_that_let_them_pass(tmp_path):
    keys = {"depth": 2, "rope_parameters": YARN_ROPE | {"attn_factor": 0.9}}
    with pytest.raises(ModelRefused, match="pass --ignore-config-key attn_factor --ignore-config-key depth"):
        check_config(tmp_path, "llama", **keys)
    with pytest.raises(ModelRefused, match="sets depth to 2, which"):
        check_config(tmp_path, "llama", ["attn_factor"], **keys)
    check_config(tmp_path, "llama", ["attn_factor", "depth"], **keys)


@pytest.mark.parametrize("name", ["qwen3", "stablelm"])
def test_an_unknown_setting_of_rope_is_refused_in_any_family(tmp_path, name):
    check_config(tmp_path, name, rope_parameters=YARN_ROPE | {"beta_fast": 16.0, "finetuned": True})
    with pytest.raises(ModelRefused, match=r"RoPE's attn_factor to 0\.9"):
        check_config(tmp_path, name, rope_parameters=YARN_ROPE | {"attn_factor": 0.9})


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("llama", {"rope_interleaved": False, "is_llama_config": True, "partial_rotary_factor": 1.0}),
        ("llama", {"unsloth_version": "2025.1", "_flash_attn_2_enabled": True, "neftune_noise_alpha": 5}),
        ("qwen3_5_moe", {"attn_output_gate": True, "mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"}),
        ("lfm2", {"block_norm_eps": 1e-5, "block_use_swiglu": True, "block_mlp_init_scale": 1.0}),
        ("lfm2", {"block_dim": 128, "conv_dim_out": 128, "num_heads": 4, "use_pos_enc": True}),
        ("llama", {"transformers.js_config": {"dtype": "q4"}, "num_beams": 1, "model_name": "mine"}),
        ("qwen3_vl", {"tie_word_embeddings": True, "layer_types": ["full_attention"] * 2}),
        ("phi3", {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False}),
    ],
)
def test_leftovers_that_change_nothing_are_accepted(tmp_path, name, keys):
    check_config(tmp_path, name, **keys)


@pytest.mark.parametrize(
    "key",
    ["attention.clamp_kqv", "attention.sliding_window", "logit_scale", "rope.scaling.attn_factor", "novel"],
)
def test_a_gguf_key_that_nothing_reads_is_refused_unless_it_is_off(tmp_path, key):
    open_gguf(tmp_path, {f"llama.{key}": 0, "llama.vocab_size": 265, "quantize.by": "someone"})
    with pytest.raises(ModelRefused, match=f"it sets llama.{key} to 8, which is not implemented"):
        open_gguf(tmp_path, {f"llama.{key}": 8})


@pytest.mark.parametrize(("context", "factor"), [(32_768, None), (131_072, 8)])
def test_ollamas_names_for_the_bases_of_rope(tmp_path, context, factor):
    _, metadata, tensors = random_llama()
    metadata = {key.replace("llama", "gemma3"): value for key, value in metadata.items()}
    metadata |= {"gemma3.rope.global.freq_base": 1e6, "gemma3.rope.local.freq_base": 2e4}
    path = write_gguf(
        tmp_path / "model.gguf", "gemma3", metadata | {"gemma3.context_length": context}, tensors
    )
    full, sliding = map(opened(path).config.rope_parameters.get, ("full_attention", "sliding_attention"))
    assert (full["rope_theta"], full.get("factor"), sliding["rope_theta"]) == (1e6, factor, 2e4)


def test_a_gguf_file_in_f16_runs_in_bfloat16_on_a_card(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert (
        choose_dtype(open_gguf(tmp_path, {}, Type.F16), EngineOptions(), torch.device("cuda"))
        == torch.bfloat16
    )


def test_a_gguf_files_sampling_defaults(tmp_path):
    assert sampling_defaults(open_gguf(tmp_path, VOCABULARY), "auto") == {}
    stated = {"general.sampling.temp": 0.7, "general.sampling.top_p": 0.9, "general.sampling.top_k": -1}
    checkpoint = open_gguf(tmp_path, stated | {"tokenizer.ggml.suppress_tokens": [4, 999]})
    assert sampling_defaults(checkpoint, EngineOptions().generation_config) == {"top_p": 0.9, "top_k": 0}
    assert sampling_defaults(checkpoint, "auto")["temperature"] == 0.7
    assert suppressed_tokens(checkpoint, 265) == [4]


async def test_suppressed_tokens_give_transformers_reply_and_keep_their_logprobs_in_a_prompt(tmp_path):
    model, _ = save_tiny_model("llama", tmp_path)
    prompt = [5, 6, 7]

    def reference_reply(**settings):
        return model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False, **settings)[
            0, 3:
        ].tolist()

    favourites = reference_reply()
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": favourites}))
    async with load_engine(EngineOptions(model=str(tmp_path), device="cpu", kv_cache_tokens=64)) as engine:
        greedy = SamplingParams(temperature=0, logprobs=0)
        reply = await generate(engine, Request(prompt, greedy, max_tokens=6))
        scored = await generate(engine, Request(prompt + favourites, greedy, max_tokens=1, score_from=3))
    assert reply.ids == reference_reply(suppress_tokens=favourites) != favourites
    assert scored.ids[-1] not in favourites
    assert min(each.chosen for each in scored.finish.prompt_logprobs) > -6
