"""One tuning run, from checked rows to a published folder."""

import gc
import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError

from formwork.engine.models.device import choose_device
from formwork.engine.options import DEFAULT_MODEL
from formwork.server.extraction.records import ExtractionError, Record
from formwork.server.extraction.schema import RecordSchema
from formwork.server.manifest import Manifest, weight_digests
from formwork.server.tuned.head import WEIGHTS
from formwork.server.tuned.short_form import ShortForm
from formwork.server.tuning import calibration
from formwork.server.tuning.batches import PROMPT, Batches
from formwork.server.tuning.choices import FittedHead, answers_of
from formwork.server.tuning.evaluation import Untuned, score, suspects, tuned_records, untuned_records
from formwork.server.tuning.page import PAGE, page
from formwork.server.tuning.plan import USUAL, Plan, best_base, plan_for
from formwork.server.tuning.report import Comparison, Report
from formwork.server.tuning.rows import Row, Split
from formwork.server.tuning.training import Progress, Trainer
from formwork.server.tuning.workspace import Workspace
from formwork.version import VERSION

_UNTUNED_SHARE = 0.08
"""The share of a tuning run's time that goes to the baseline: an untuned model with few-shot examples."""
_MIN_UNTUNED_SECONDS = 3
_SEEN_SHARE = 0.25
"""The size of each of two samples of training rows that are evaluated, relative to the held-out rows.

One sample is random, and the other has the rows with the highest loss.
"""
_REPLY_ROOM = 4
"""The token limit of a reply during evaluation, as a multiple of the longest target reply's tokens."""
_HEAD_SHARE = 0.15
"""The share of a tuning run's time that is reserved for fitting and evaluating a classifier head."""


@dataclass(frozen=True)
class Job:
    """The checked rows and the options of a tuning run."""

    schema: RecordSchema
    form: ShortForm
    split: Split
    output: Path
    instructions: str | None
    locale: str | None
    model: str | None
    device: str
    minutes: float
    precision: float
    seed: int

    def digest(self) -> str:
        """Hashes a tuning job's rows and options, to tell whether an interrupted run can be resumed."""
        rows = [[row.text, row.record] for row in (*self.split.training, *self.split.held_out)]
        flags = self.instructions, self.locale, self.model, self.minutes, self.seed
        return hashlib.sha256(json.dumps([VERSION, self.schema.definition, rows, flags]).encode()).hexdigest()


class Run:
    def __init__(
        self, job: Job, started: float, say: Callable[[str], None], on_step: Callable[[int, int], None]
    ) -> None:
        """Prepares a tuning run.

        `say` gets a line for each stage, and `on_step` each step's number and the total.
        """
        self._job, self._started, self._say, self._on_step = job, started, say, on_step
        self._device = choose_device(job.device)
        self._answers = answers_of(job.schema)
        self._seen_count = max(round(len(job.split.held_out) * _SEEN_SHARE), 3)
        self._loaded: tuple[str, Trainer, Batches] | None = None
        self._manifest = Manifest(
            model="",
            record_schema=job.schema.definition,
            instructions=job.instructions,
            prompt=PROMPT,
            locale=job.locale,
            precision=job.precision,
        )

    def run(self) -> Report:
        try:
            with Workspace(self._job.output, self._job.digest()) as workspace:
                report = self._tune(workspace)
                (workspace.result / PAGE).write_text(page(report), encoding="utf-8")
                workspace.publish()
                return report
        except (OSError, SafetensorError) as error:
            raise ExtractionError(
                f"can't write beside {self._job.output}: {getattr(error, 'strerror', None) or error}. "
                "Nothing there has changed. Once that is mended, run the same command again to go on"
            ) from None

    def _tune(self, workspace: Workspace) -> Report:
        job, split, manifest = self._job, self._job.split, self._manifest
        self._say(f"Training on {len(split.training)} rows, and holding out {len(split.held_out)}")
        if workspace.resumed:
            self._say("Going on from an earlier run")
        untuned = workspace.once("untuned.json", Untuned, self._untuned).records
        plan = workspace.once("plan.json", Plan, self._plan)
        progress, too_long, longest = self._train(plan, workspace)

        self._say("Checking it on the held-out rows")
        oddest = sorted(
            split.training[self._seen_count :], key=lambda row: -progress.surprises.get(row.place, 0)
        )
        rows = [*split.held_out, *split.training[: self._seen_count], *oddest[: self._seen_count]]
        records = self._records(workspace.result, rows, _REPLY_ROOM * longest + 64)
        held_out = records[: len(split.held_out)]
        scorer = score(split.held_out, held_out)
        values = calibration.fit(list(calibration.value_cases(scorer, held_out)), job.precision)
        nulls = calibration.fit(list(calibration.null_cases(split.held_out, held_out)), job.precision)
        manifest.values, manifest.nulls = values.calibration, nulls.calibration
        manifest.digests = weight_digests(workspace.result)
        manifest.write(workspace.result)

        compared = [score(split.held_out, each[: len(untuned)]).fields for each in (untuned, held_out)]
        return Report(
            folder=job.output,
            model=plan.model,
            uses_head=manifest.head is not None,
            training_rows=len(split.training) - len(too_long),
            held_out_rows=len(split.held_out),
            repeats=split.repeats,
            too_long=too_long,
            conflicts=split.conflicts,
            failed=[
                f"{row.place}: {each.error}" for row, each in zip(rows, held_out, strict=False) if each.error
            ],
            steps=progress.step,
            wanted_steps=plan.wanted_steps,
            losses=progress.losses,
            seconds=time.perf_counter() - self._started,
            allowed_minutes=job.minutes,
            fields=scorer.fields,
            right_documents=scorer.right_documents,
            seen=score(split.training, records[len(held_out) :][: self._seen_count]).total,
            comparison=Comparison(
                model=self._untuned_model, rows=len(untuned), before=compared[0], after=compared[1]
            ),
            precision=job.precision,
            outcomes=values.outcomes,
            is_certified=values.calibration.threshold is not None,
            nulls_need_review=bool(nulls.outcomes) and nulls.calibration.threshold is None,
            suspects=suspects(rows, records, manifest),
        )

    @property
    def _untuned_model(self) -> str:
        return self._job.model or DEFAULT_MODEL

    def _untuned(self) -> Untuned:
        if (seconds := self._job.minutes * 60 * _UNTUNED_SHARE) < _MIN_UNTUNED_SECONDS:
            return Untuned(records=[])
        self._say(f"Trying {self._untuned_model} with examples, to compare")
        return untuned_records(
            self._untuned_model, self._job.device, self._manifest, self._job.split, seconds
        )

    def _plan(self) -> Plan:
        job, checked = self._job, len(self._job.split.held_out) + 2 * self._seen_count

        def measured(model: str) -> tuple[Batches, float, float, int]:
            trainer, batches = self._load(model)
            speed = trainer.tokens_a_second(batches.typical())
            seconds = job.minutes * 60 * (1 - _HEAD_SHARE * bool(self._answers))
            return batches, speed, seconds - (time.perf_counter() - self._started), checked

        first = job.model or USUAL.name
        found = measured(first)
        model = job.model or best_base(*found)
        return plan_for(model, *(found if model == first else measured(model)))

    def _load(self, model: str) -> tuple[Trainer, Batches]:
        if not (self._loaded and self._loaded[0] == model):
            self._say(f"Loading {model}")
            self._loaded = None
            trainer = Trainer(model, self._device, self._job.seed)
            self._loaded = (
                model,
                trainer,
                Batches(model, self._job.split.training, self._job.form, self._job.seed),
            )
        return self._loaded[1:]

    def _train(self, plan: Plan, workspace: Workspace) -> tuple[Progress, list[str], int]:
        """Trains and saves the adapter.

        Returns the progress, the rows that were too long, and the tokens of the longest target reply.
        """
        trainer, batches = self._load(plan.model)
        self._say(f"Training for {plan.steps} steps, which are {plan.steps / batches.epoch_steps:.1f} epochs")
        started = time.perf_counter()
        progress = trainer.train(
            batches,
            plan.steps,
            plan.seconds,
            workspace,
            lambda each: self._on_step(each.step, plan.steps),
        )
        # An interrupted run's time counts too.
        self._started -= max(progress.seconds - (time.perf_counter() - started), 0)
        trainer.save(workspace.result)
        # A relative path would name another folder wherever the adapter is served from.
        local = Path(plan.model).expanduser()
        self._manifest.model = str(local.resolve()) if local.exists() else plan.model
        self._manifest.revision = trainer.revision
        self._manifest.training = {
            "seed": self._job.seed,
            "steps": progress.step,
            "rows": len(self._job.split.training),
        }
        # The engine needs the memory.
        self._loaded = None
        del trainer
        gc.collect()
        torch.cuda.empty_cache()
        return progress, batches.too_long, batches.longest_reply

    def _records(self, folder: Path, rows: list[Row], max_tokens: int) -> list[Record]:
        """Extracts rows with the adapter, or with a classifier head if that gets more held-out rows right."""
        split, manifest = self._job.split, self._manifest
        (folder / WEIGHTS).unlink(missing_ok=True)
        manifest.write(folder)
        records = tuned_records(folder, self._job.device, rows, max_tokens)
        if not self._answers:
            return records
        self._say("Fitting a head, since the answer is one choice")
        head = FittedHead(self._answers, split.training, self._device)
        candidates = [each.value for each in records], head.answer([row.text for row in split.held_out])
        by_adapter, by_head = (
            sum(row.record == value for row, value in zip(split.held_out, each, strict=False))
            for each in candidates
        )
        self._say(
            f"Of {len(split.held_out)} held-out rows, the head has {by_head} right, the adapter {by_adapter}"
        )
        if by_head <= by_adapter:
            return records
        manifest.head = head.save(folder)
        manifest.write(folder)
        return tuned_records(folder, self._job.device, rows, max_tokens)
