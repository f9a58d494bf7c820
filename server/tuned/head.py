"""A linear classifier over a sentence encoder, for a task whose answer is one choice."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from formwork.engine.weights.files import refusing
from formwork.engine.weights.repository import open_repository
from formwork.server.manifest import Head

WEIGHTS = "head.safetensors"
_WINDOW_TOKENS = 384
_BATCH = 16


class SentenceEncoder:
    """Embeds a text as the mean of its tokens' vectors. A long text is read in windows, and not cut."""

    def __init__(self, name: str, revision: str | None, device: torch.device) -> None:
        with refusing(name):
            self.revision = revision = open_repository(name, revision).revision
            self._tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
            self._model = AutoModel.from_pretrained(name, revision=revision).to(device).eval()

    @torch.inference_mode()
    def encode(self, texts: Sequence[str]) -> Tensor:
        cut = self._tokenizer(
            list(texts), truncation=True, max_length=_WINDOW_TOKENS, return_overflowing_tokens=True
        )
        windows = sorted(
            zip(cut["input_ids"], cut["overflow_to_sample_mapping"], strict=True),
            key=lambda each: len(each[0]),
        )
        sums = torch.zeros(len(texts), self._model.config.hidden_size)
        for first in range(0, len(windows), _BATCH):
            tokens, owners = zip(*windows[first : first + _BATCH], strict=True)
            batch = self._tokenizer.pad({"input_ids": list(tokens)}, return_tensors="pt").to(
                self._model.device
            )
            states = self._model(**batch).last_hidden_state * batch["attention_mask"][..., None]
            sums.index_add_(0, torch.tensor(owners), states.sum(1).float().cpu())
        return torch.nn.functional.normalize(sums)


class Classifier:
    """Picks a choice from a text's embedding.

    It runs on the CPU, since the engine has sized its cache to the card.
    """

    def __init__(self, head: Head, folder: Path) -> None:
        self.answers = head.answers
        self._encoder = SentenceEncoder(head.encoder, head.revision, torch.device("cpu"))
        with refusing(str(folder / WEIGHTS)):
            self._weights = load_file(folder / WEIGHTS)

    def probabilities(self, text: str) -> list[float]:
        scores = self._encoder.encode([text])[0] @ self._weights["weight"].T + self._weights["bias"]
        return scores.softmax(0).tolist()
