"""A tuned folder without weights, for a scripted model, and a tiny model to tune."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from formwork.server.manifest import Calibration, Manifest
from tests.engine.scripted import load_tokenizer
from tests.model import MODEL

TEXT_OR_NULL = {"type": ["string", "null"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": TEXT_OR_NULL,
        "dish": TEXT_OR_NULL | {"description": "What to eat"},
        "time": TEXT_OR_NULL,
    },
    "required": ["city", "dish", "time"],
}


def save_tiny_model(folder):
    tokenizer = load_tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_folder(path, **fields):
    plain = Calibration(bias=0, weights={"prior": 1}, threshold=0.9)
    defaults = {"model": MODEL, "record_schema": SCHEMA, "prompt": "Extract.", "precision": 0.9}
    Manifest(**defaults | {"values": plain, "nulls": plain} | fields).write(path)
    return path
