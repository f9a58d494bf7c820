"""Converts to GGUF with llama.cpp's converter. The files have no vocabulary."""

import json
from pathlib import Path

import conversion
import gguf
from jobs import run


def produce(source, output, _tokens, file_type="ALL_F32", **settings):
    (architecture,) = json.loads(Path(source, "config.json").read_text())["architectures"]
    converter = conversion.get_model_class(architecture)
    converter = getattr(converter, "Ministral3Model", converter)
    converter.set_vocab, converter.no_mtp = lambda self: None, True
    output.mkdir()
    converter(
        Path(source), gguf.LlamaFileType[file_type], output / "model.gguf", eager=True, **settings
    ).write()


run(produce)
