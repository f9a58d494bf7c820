"""What the scripts of this folder share. They run with the producers' packages, and import none of Formwork.

A script reads a list of jobs from its standard input. Each job names a saved `source` model, an `output`
folder, and `settings` for the script's `produce`. Beside the producer's files, the folder gets the logits
that `produce` returns: those of the producer's own model, for the job's `tokens`.
"""

import gc
import json
import sys
import traceback
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def model_class(source):
    has_vision = getattr(AutoConfig.from_pretrained(source), "vision_config", None)
    return AutoModelForImageTextToText if has_vision else AutoModelForCausalLM


def load(source):
    return model_class(source).from_pretrained(source, dtype=torch.float32)


def logits(model, tokens):
    with torch.no_grad():
        return model(input_ids=tokens, use_cache=False).logits[0].float()


def run(produce):
    """Runs the jobs. One that fails leaves its traceback, and so fails only its own test."""
    gc.freeze()  # Producers collect garbage after every layer, which takes seconds among all their modules.
    for job in json.load(sys.stdin):
        output = Path(job["output"])
        torch.manual_seed(0)
        try:
            expected = produce(job["source"], output, torch.tensor(job["tokens"]), **job["settings"])
            torch.save(expected, output / "logits.pt")
        except Exception:
            output.mkdir(exist_ok=True)
            (output / "failure.txt").write_text(traceback.format_exc())
