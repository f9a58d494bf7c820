"""Converts to GGUF with llama.cpp's converter. The files have no vocabulary."""

import json
from pathlib import Path

import conversion
import gguf
from jobs import run


def produce(source, output, _tokens, file_type="ALL_F32", mmproj=False, **settings):
    kind = conversion.ModelType.MMPROJ if mmproj else conversion.ModelType.TEXT
    architecture = conversion.get_model_architecture(
        json.loads(Path(source, "config.json").read_text()), kind
    )
    converter = conversion.get_model_class(architecture, mmproj)
    converter = getattr(converter, "Ministral3Model", converter)
    converter.set_vocab, converter.no_mtp = lambda self: None, True
    output.mkdir(exist_ok=True)
    name = "mmproj.gguf" if mmproj else "model.gguf"
    converter(Path(source), gguf.LlamaFileType[file_type], output / name, eager=True, **settings).write()


run(produce)
