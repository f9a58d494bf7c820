"""Training a LoRA adapter with PEFT."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from formwork.engine.errors import ModelRefused, NotFusable
from formwork.engine.weights.files import refusing
from formwork.engine.weights.repository import open_repository
from formwork.server.tuning.batches import Batches, Example
from formwork.server.tuning.optimizer import Muon
from formwork.server.tuning.packed_layers import pack_frozen_layers
from formwork.server.tuning.workspace import Workspace

RANK = 16
_RATE_TIMES_WIDTH = 0.55
"""The peak learning rate times the model's hidden size.

The rate is lower for runs past `_SHORT_RUN` steps.
"""
_SHORT_RUN = 64
_SCALE_PER_WEIGHT = 12
"""The LoRA scale as a multiple of the base model's typical weight, which differs tenfold between families."""
_WARM_UP_SHARE = 0.05
_RECOMPUTED_TOKENS = 2048
"""The batch size in tokens past which activations are recomputed in the backward pass, to save memory."""
_PROBE_SECONDS = 4
_PROBE_STEPS = 5
_SAVE_SECONDS = 30
_CHECKPOINT = "checkpoint.pt"


@dataclass
class Progress:
    """The progress of training an adapter: the steps and seconds so far, and the losses."""

    step: int = 0
    seconds: float = 0
    losses: list[float] = field(default_factory=list)
    """The training loss of each step: the mean over the batch's target tokens."""
    surprises: dict[str, float] = field(default_factory=dict)
    """The highest loss of a token in each training row when it was last seen, by the row's place."""


class Trainer:
    """A base model with a new adapter, and the optimizer that trains it."""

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
        typical = median(each.std().item() for each in base.parameters() if each.dim() == 2)
        alpha = max(round(RANK * _SCALE_PER_WEIGHT * typical), 1)
        config = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=alpha, target_modules="all-linear")
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self._model = get_peft_model(base, config).to(device).train()
        if device.type == "cpu":
            with suppress(NotFusable):
                pack_frozen_layers(self._model)
        self._device = device
        self._recomputes = False
        self._parameters = [each for each in self._model.parameters() if each.requires_grad]
        self._optimizer = Muon(self._parameters)

    def tokens_a_second(self, batch: list[Example]) -> float:
        """Measures the training speed in tokens a second, with passes that change no weight."""
        seconds: list[float] = []
        while len(seconds) < 3 or (sum(seconds) < _PROBE_SECONDS and len(seconds) < _PROBE_STEPS):
            started = time.perf_counter()
            self._backward(batch)
            seconds.append(time.perf_counter() - started)
        self._model.zero_grad()
        # The first passes are slow, as they touch new memory. `train` copes with a guess that is too high.
        return sum(example.length for example in batch) / min(seconds)

    def train(
        self,
        batches: Batches,
        steps: int,
        seconds: float,
        workspace: Workspace,
        on_step: Callable[[Progress], None],
    ) -> Progress:
        """Trains the adapter, resuming from saved progress.

        The learning rate reaches 0 as steps or time run out.
        """
        progress = self._restore(workspace.path / _CHECKPOINT)
        started = time.perf_counter() - progress.seconds
        saved, peak_rate = progress.seconds, self._rate * min(_SHORT_RUN / steps, 1) ** 0.25
        for batch in islice(batches, progress.step, steps):
            # The clock counts only once it is well ahead of the steps, so that a run repeats if it can.
            done = max(progress.step / steps, 2 * progress.seconds / seconds - 1)
            if done >= 1:
                break
            warm = min((progress.step + 1) / max(steps * _WARM_UP_SHARE, 1), 1)
            loss, surprises = self._backward(batch)
            torch.nn.utils.clip_grad_norm_(self._parameters, 1, error_if_nonfinite=True)
            self._optimizer.step(peak_rate * warm * (1 - done))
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
        """Runs forward and backward on a batch. Returns the mean loss, and each row's highest token loss."""
        length = max(each.length for each in batch) - 1
        if (is_long := length * len(batch) > _RECOMPUTED_TOKENS) != self._recomputes:
            self._recomputes = is_long
            if is_long:
                self._model.gradient_checkpointing_enable({"use_reentrant": False})
            else:
                self._model.gradient_checkpointing_disable()
        # No token attends to padding on its right, so no mask is needed.
        tokens = [(each.prompt + each.reply + [0] * length)[:length] for each in batch]
        scored = [[len(each.prompt) - 1 <= at < each.length - 1 for at in range(length)] for each in batch]
        inputs, is_scored = (torch.tensor(each, device=self._device) for each in (tokens, scored))
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, states: states[0][is_scored][None]):
            logits = self._model(input_ids=inputs, use_cache=False).logits[0]
        targets = torch.tensor([token for each in batch for token in each.reply], device=self._device)
        losses = torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")
        (loss := losses.mean()).backward()
        return loss.item(), [row.max().item() for row in losses.split([len(each.reply) for each in batch])]

    def _checkpoint(self, progress: Progress, workspace: Workspace) -> None:
        weights = get_peft_model_state_dict(self._model, save_embedding_layers=False)
        state = {"weights": weights, "momenta": self._optimizer.momenta, "progress": vars(progress)}
        with workspace.writing(_CHECKPOINT) as file:
            torch.save(state, file)

    def _restore(self, path: Path) -> Progress:
        if not path.exists():
            return Progress()
        state: dict[str, Any] = torch.load(path, map_location=self._device)
        set_peft_model_state_dict(self._model, state["weights"])
        self._optimizer.momenta = state["momenta"]
        return Progress(**state["progress"])
