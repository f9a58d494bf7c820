"""Training a LoRA adapter with PEFT."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from formwork.engine.errors import ModelRefused
from formwork.engine.weights.files import refusing
from formwork.engine.weights.repository import open_repository
from formwork.server.tuning.batches import Batches, Example
from formwork.server.tuning.workspace import Workspace

RANK = 16
_RATE_TIMES_WIDTH = 0.55
"""The best learning rate falls with a model's width. This gives about 1e-3 for the smallest."""
_WARM_UP_SHARE = 0.05
_RECOMPUTED_TOKENS = 2048
"""A longer batch recomputes its activations in the backward pass, to save memory."""
_PROBE_SECONDS = 4
_PROBE_STEPS = 5
_SAVE_SECONDS = 30
_IGNORED = -100
_CHECKPOINT = "checkpoint.pt"


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0
    losses: list[float] = field(default_factory=list)
    """Each step's mean over its replies' tokens."""
    surprises: dict[str, float] = field(default_factory=dict)
    """By each row's place, the highest loss of one of its tokens when it was last seen."""


class Trainer:
    def __init__(self, name: str, device: torch.device, seed: int) -> None:
        if name.endswith(".gguf") or (":" in name and not Path(name).exists()):
            raise ModelRefused(
                f"{name} is a GGUF file, which can't be tuned. Name the model that it was made from."
            )
        is_fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        disable_progress_bar()
        with refusing(name):
            self.revision = open_repository(name, None).revision
            base = AutoModelForCausalLM.from_pretrained(
                name, revision=self.revision, dtype=torch.bfloat16 if is_fast else torch.float32
            )
        self._rate = _RATE_TIMES_WIDTH / base.config.get_text_config().hidden_size
        config = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self._model = get_peft_model(base, config).to(device).train()
        self._device = device
        self._recomputes = False
        self._parameters = [each for each in self._model.parameters() if each.requires_grad]
        self._optimizer = torch.optim.AdamW(self._parameters, weight_decay=0, fused=True)

    def tokens_a_second(self, batch: list[Example]) -> float:
        """The training speed, measured on passes that change no weight."""
        seconds: list[float] = []
        while len(seconds) < 2 or (sum(seconds) < _PROBE_SECONDS and len(seconds) < _PROBE_STEPS):
            started = time.perf_counter()
            self._backward(batch)
            seconds.append(time.perf_counter() - started)
        self._optimizer.zero_grad()
        return sum(example.length for example in batch) / median(seconds[1:])

    def train(
        self,
        batches: Batches,
        steps: int,
        seconds: float,
        workspace: Workspace,
        on_step: Callable[[Progress], None],
    ) -> Progress:
        """Goes on from the workspace's checkpoint. If `seconds` run out first, so does the learning rate."""
        progress = self._restore(workspace.path / _CHECKPOINT)
        started = time.perf_counter() - progress.seconds
        saved = progress.seconds
        for batch in islice(batches, progress.step, steps):
            # The clock counts only once it is well ahead of the steps, so that a run repeats if it can.
            done = max(progress.step / steps, 2 * progress.seconds / seconds - 1)
            if done >= 1:
                break
            warm = min((progress.step + 1) / max(steps * _WARM_UP_SHARE, 1), 1)
            self._optimizer.param_groups[0]["lr"] = self._rate * warm * (1 - done)
            loss, surprises = self._backward(batch)
            torch.nn.utils.clip_grad_norm_(self._parameters, 1, error_if_nonfinite=True)
            self._optimizer.step()
            self._optimizer.zero_grad()
            progress.step, progress.seconds = progress.step + 1, time.perf_counter() - started
            progress.losses.append(loss)
            progress.surprises |= {each.place: value for each, value in zip(batch, surprises, strict=True)}
            if progress.seconds - saved > _SAVE_SECONDS:
                self._checkpoint(progress, workspace)
                saved = progress.seconds
            on_step(progress)
        self._checkpoint(progress, workspace)
        return progress

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(str(folder), save_embedding_layers=False)
        # PEFT's model card is a blank form.
        (folder / "README.md").unlink(missing_ok=True)

    def _backward(self, batch: list[Example]) -> tuple[float, list[float]]:
        """Rows are padded on the left, so that logits are needed only for the last positions."""
        length, kept = max(each.length for each in batch), max(len(each.reply) for each in batch)
        if (is_long := length * len(batch) > _RECOMPUTED_TOKENS) != self._recomputes:
            self._recomputes = is_long
            if is_long:
                self._model.gradient_checkpointing_enable({"use_reentrant": False})
            else:
                self._model.gradient_checkpointing_disable()
        tokens = self._padded([(each.prompt + each.reply)[:-1] for each in batch], 0)
        mask = self._padded([[1] * (each.length - 1) for each in batch], 0)
        targets = self._padded([each.reply for each in batch], _IGNORED)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = self._model(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            logits_to_keep=kept,
            use_cache=False,
        ).logits[:, -kept:]
        losses = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), targets.flatten(), ignore_index=_IGNORED, reduction="none"
        )
        loss = losses.sum() / sum(len(each.reply) for each in batch)
        loss.backward()
        return loss.item(), losses.view_as(targets).amax(1).tolist()

    def _padded(self, rows: list[list[int]], filler: int) -> Tensor:
        width = max(map(len, rows))
        return torch.tensor([[filler] * (width - len(row)) + row for row in rows], device=self._device)

    def _checkpoint(self, progress: Progress, workspace: Workspace) -> None:
        weights = get_peft_model_state_dict(self._model, save_embedding_layers=False)
        state = {"weights": weights, "optimizer": self._optimizer.state_dict(), "progress": vars(progress)}
        with workspace.writing(_CHECKPOINT) as file:
            torch.save(state, file)

    def _restore(self, path: Path) -> Progress:
        if not path.exists():
            return Progress()
        state: dict[str, Any] = torch.load(path, map_location=self._device)
        set_peft_model_state_dict(self._model, state["weights"])
        self._optimizer.load_state_dict(state["optimizer"])
        return Progress(**state["progress"])
