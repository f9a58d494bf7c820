"""Quantizes with AutoRound, which writes its own format, GPTQ's and AWQ's."""

from pathlib import Path

from auto_round import AutoRound
from jobs import load, logits, run
from transformers import AutoTokenizer


def produce(source, output, tokens, layout, at_once=False, **settings):
    tokenizer = AutoTokenizer.from_pretrained(source)
    settings = {"iters": 0, "disable_opt_rtn": True, "amp": False, "low_cpu_mem_usage": False} | settings
    quantizer = AutoRound(load(source), tokenizer, device_map="cpu", **settings)
    model, _ = quantizer.quantize()
    expected = logits(model, tokens)
    if at_once:  # Each layer is packed as soon as it is quantized, by other code.
        quantizer = AutoRound(load(source), tokenizer, device_map="cpu", **settings)
        _, folder = quantizer.quantize_and_save(f"{output} parent", format=layout)
        Path(folder if isinstance(folder, str) else folder[0]).rename(output)
    else:
        quantizer.save_quantized(str(output), format=layout)
    return expected


run(produce)
