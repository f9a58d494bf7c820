"""Whether published configs are served with transformers' logits, or refused before any download.

python -m benchmarks.published FOLDER [--only TEXT]...

FOLDER is searched for files named NAME_config.json or NAME/config.json. An hf_quant_config.json or a gzipped
model.safetensors.index.json may lie beside each, named in the same way.

A config is first opened at its full size, in a folder that has no weights: a refusal there needs no download.
Then it is shrunk, given random weights, and served twice, with --dtype float32 and with default settings.
"""

import argparse
import gzip
import json
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import transformers
from torch import Tensor

from benchmarks.published import writing
from benchmarks.published.shrinking import Config, shrink
from formwork.engine.errors import ModelRefused, summary
from formwork.engine.loading import build_runner
from formwork.engine.models.support import check_supported
from formwork.engine.options import EngineOptions
from formwork.engine.weights.checkpoint import open_checkpoint
from tests.engine.models.caches import Caches
from tests.engine.models.tiny import run
from tests.producers.running import producers_logits, run_producer

FLOAT32_LIMIT = 1e-3
"""The tolerance for logits in float32: the largest relative error (by norm) at any position."""
DEFAULT_LIMIT = 0.1
"""The tolerance for logits under default settings: the relative error at the median position.

Unrelated logits are 1.4 off.
"""
DECODED = 8
QUANT_CONFIG, INDEX = "hf_quant_config.json", "model.safetensors.index.json.gz"


@dataclass
class Published:
    name: str
    config: Config
    quant_config: Config | None
    tensors: list[str] | None

    @property
    def modelopt(self) -> Config | None:
        stated = self.config.get("quantization_config") or (self.quant_config or {}).get("quantization")
        return stated if stated and "quant_algo" in stated else None

    def write_configs(self, config: Config, folder: Path) -> None:
        writing.write_json(folder / "config.json", config)
        (folder / QUANT_CONFIG).unlink(missing_ok=True)
        if self.quant_config:
            writing.write_json(folder / QUANT_CONFIG, self.quant_config)


def find(folder: Path) -> list[Published]:
    found = []
    for path in sorted(folder.rglob("*config.json")):
        if "model_type" in (config := json.loads(path.read_text())):
            start = path.name.removesuffix("config.json")
            quant, index = (path.with_name(start + name) for name in (QUANT_CONFIG, INDEX))
            quant_config = json.loads(quant.read_text()) if quant.exists() else None
            tensors = (
                list(json.loads(gzip.decompress(index.read_bytes()))["weight_map"])
                if index.exists()
                else None
            )
            found.append(Published(start.rstrip("_") or path.parent.name, config, quant_config, tensors))
    return found


def refusal(published: Published, folder: Path) -> str | None:
    folder.mkdir()
    published.write_configs(published.config, folder)
    try:
        check_supported(open_checkpoint(EngineOptions(model=str(folder))))
    except ModelRefused as reason:
        return str(reason).replace(str(folder), "it")
    return None


def expected_logits(published: Published, folder: Path) -> Tensor:
    """Writes a random checkpoint for a published config to the folder, and returns its right logits."""
    config = shrink(published.config)
    if published.modelopt:
        expected = producers_logits(folder)
    else:
        writing.write_plain(config, folder)
        if "quantization_config" in config:
            writing.quantize(config, folder)
        if published.tensors:
            writing.rename_like(published.tensors, folder)
        expected = writing.transformers_logits(config, folder)
    published.write_configs(config, folder)
    return expected


def errors(folder: Path, expected: Tensor, dtype: Literal["auto", "float32"]) -> tuple[Tensor, str]:
    """Runs a checkpoint, and returns its logits' error at each position and which layers ran it.

    The layers are `fused` or `generic`. The last tokens are decoded one at a time.
    """
    options = EngineOptions(
        model=str(folder), device="cpu", dtype=dtype, kv_cache_tokens=256, weight_cache_gb=0
    )
    messages: list[str] = []
    runner = build_runner(open_checkpoint(options), options, messages.append)
    sequence = Caches(runner).sequence(writing.TOKENS[0].tolist())
    found = torch.cat(
        [run(runner, sequence.next(count)) for count in [len(expected) - DECODED] + [1] * DECODED]
    )
    layers = "generic" if any("generic" in message for message in messages) else "fused"
    return (found - expected).norm(dim=1) / expected.norm(dim=1), layers


def judge(published: Published, folder: Path) -> tuple[str, str]:
    expected = expected_logits(published, folder)
    exact, (rounded, layers) = errors(folder, expected, "float32")[0], errors(folder, expected, "auto")
    bits = sorted(
        {round(each) for each in open_checkpoint(EngineOptions(model=str(folder))).inspect().values()}
    )
    notes = f"float32 {exact.max():.0e}, default {rounded.median():.0e}" + (f", bits {bits}" if bits else "")
    is_quantized = bool(published.quant_config) or "quantization_config" in published.config
    is_right = exact.max() < FLOAT32_LIMIT and rounded.median() < DEFAULT_LIMIT and bool(bits) == is_quantized
    return f"served, {layers}" if is_right else "FAILED", notes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", action="append", help="Only the configs whose name holds this text.")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts: Counter[str] = Counter()

    def report(published: Published, outcome: str, notes: str) -> None:
        counts[outcome] += 1
        print(f"{published.name:55} {outcome:16} {notes}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        accepted, jobs = [], []
        for each in find(arguments.folder):
            if arguments.only and not any(text in each.name for text in arguments.only):
                continue
            if reason := refusal(each, Path(scratch, f"{each.name} whole")):
                report(each, "refused", reason)
                continue
            accepted.append(each)
            if each.modelopt:
                writing.write_plain(shrink(each.config), source := Path(scratch, f"{each.name} plain"))
                jobs.append(writing.modelopt_job(each.modelopt, source, Path(scratch, each.name)))
        if jobs:
            run_producer("modelopt", jobs)
        for each in accepted:
            try:
                report(each, *judge(each, Path(scratch, each.name)))
            except Exception as error:
                report(each, "FAILED", summary(error))
    print(
        f"{counts.total()} configs:",
        "; ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())),
    )
    sys.exit(1 if counts["FAILED"] else 0)


if __name__ == "__main__":
    main()
