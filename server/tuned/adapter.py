"""A tuned adapter as the server holds it, and what it makes of a request that names it."""

import json
import logging
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import jsonschema_rs

from formwork.engine.options import EngineOptions
from formwork.engine.request import Request
from formwork.grammar.constraints import JsonSchema
from formwork.server.body import Json
from formwork.server.errors import ApiError
from formwork.server.manifest import Manifest, read_manifest
from formwork.server.prompts.prompter import Conversation, Prompter
from formwork.server.prompts.thinking import ThinkingWish
from formwork.server.tuned.short_form import ShortForm
from formwork.server.tuned.signals import ALTERNATIVES

if TYPE_CHECKING:
    from formwork.server.tuned.head import Classifier

CALIBRATED_SETTINGS = ("quantize", "kv_cache_dtype", "chat_template", "repair", "coalesce")
"""The engine's options that change a model's answers. An adapter is calibrated at their defaults."""


def prompt_tokens(prompter: Prompter, system: str, text: str, field: str = "messages") -> list[int]:
    """A tuned adapter's prompt for one document. Training and serving both take it from here."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    return prompter.render(Conversation(messages, thinking=ThinkingWish(enabled=False)), field).tokens


class TunedAdapter:
    def __init__(self, name: str, manifest: Manifest, options: EngineOptions) -> None:
        self.name = name
        self.manifest = manifest
        self.form = ShortForm(manifest.record_schema)
        self.uncertified = _why_uncertified(_engine_changes(manifest, options))
        """Why the review threshold doesn't hold on this engine, as a sentence. None if it holds."""
        if self.uncertified:
            logging.getLogger("formwork").warning("%s: %s", name, self.uncertified)
        self.classifier: Classifier | None = None
        if manifest.head:
            from formwork.server.tuned import head

            self.classifier = head.Classifier(manifest.head, Path(options.adapters[name]).expanduser())

    def task(self, messages: list[Json], schema: JsonSchema, field: str) -> "TunedTask | None":
        """Builds a request's `TunedTask`. None unless the conversation is one user message of text."""
        turns = [message for message in messages if message["role"] != "system"]
        if [message["role"] for message in turns] != ["user"] or turns[0].get("images"):
            return None
        try:
            form = _short_form(schema.text)
        except (jsonschema_rs.ValidationError, jsonschema_rs.ReferencingError, ValueError) as error:
            raise ApiError(f"`{field}` is not a valid schema: {str(error).splitlines()[0]}", field) from None
        if (place := self.form.differs_at(form)) is not None:
            raise ApiError(
                f"The adapter {self.name} was tuned for another schema: they differ at {json.dumps(place)}. "
                "Send that one, which is `record_schema` in its formwork.json, or name another model.",
                field,
            )
        return TunedTask(self, form, schema, turns[0]["content"])


@dataclass
class TunedTask:
    """The state of one request to a tuned adapter: its document, its schema and its sampling."""

    adapter: TunedAdapter
    form: ShortForm
    schema: JsonSchema
    text: str
    probabilities: list[float] = field(default_factory=list)
    """The classifier head's probability for each possible answer. Empty until it has run."""
    uncertified: str | None = None
    """Why the review threshold doesn't hold for this request, as a sentence. None if it holds."""
    listed: int | None = None
    """How many top logprobs the client asked for. Calibration may need more, which are not returned."""

    @property
    def constraint(self) -> JsonSchema:
        short = json.dumps(self.form.schema, ensure_ascii=False, separators=(",", ":"))
        return JsonSchema(short, strict=True, whitespace="compact", quote=self.schema.quote)

    def adjusted(self, request: Request, has_temperature: bool, may_be_cut: bool) -> Request:
        """Returns the request with the temperature, logprobs and locale that the adapter was calibrated with.

        A temperature or locale that the request sets is kept.
        """
        sampling, self.listed = request.sampling, request.sampling.logprobs
        if request.evidence:
            sampling = replace(sampling, logprobs=max(self.listed or 0, ALTERNATIVES))
        if not has_temperature:
            sampling = replace(sampling, temperature=0)
        changes = {
            "a temperature above 0": sampling.temperature > 0,
            "penalties": sampling.penalized,
            "logit_bias": bool(sampling.logit_bias),
            "quote": self.schema.quote,
            "repair switched off": request.repair is False,
            "coalesce switched off": not request.coalesce,
            "truncate_prompt_tokens": may_be_cut,
        }
        self.uncertified = self.adapter.uncertified or _why_uncertified(changes)
        return replace(request, sampling=sampling, locale=request.locale or self.adapter.manifest.locale)

    def chosen_by_head(self, request: Request) -> Request:
        """Runs the classifier, and constrains the request to its answer.

        This blocks while the encoder runs.
        """
        assert self.adapter.classifier
        self.probabilities = self.adapter.classifier.probabilities(self.text)
        answer = self.adapter.classifier.answers[self.probabilities.index(max(self.probabilities))]
        return replace(request, constraint=JsonSchema(json.dumps({"const": answer}), whitespace="compact"))


def load_tuned(options: EngineOptions) -> dict[str, TunedAdapter]:
    """Loads those of an engine's adapters that `formwork tune` wrote, by name."""
    return {
        name: TunedAdapter(name, manifest, options)
        for name, path in options.adapters.items()
        if (manifest := read_manifest(path))
    }


def _engine_changes(manifest: Manifest, options: EngineOptions) -> dict[str, bool]:
    """Says, for each setting that changes a model's answers, whether it differs from the calibration's."""
    served, tuned = (Path(each).expanduser().resolve() for each in (options.model, manifest.model))
    return {
        f"another base model than {Path(manifest.model).name}": served != tuned,
        "another revision of the base model": served == tuned and options.revision != manifest.revision,
        "--quantize": bool(options.quantize),
        "--kv-cache-dtype fp8": options.fp8_kv,
        "--chat-template": bool(options.chat_template),
        "--no-repair": not options.repair,
        "--no-coalesce": not options.coalesce,
    }


def _why_uncertified(changes: dict[str, bool]) -> str | None:
    if causes := " and ".join(name for name, is_changed in changes.items() if is_changed):
        return f"Every value is marked for review, since the threshold was not certified with {causes}."
    return None


@lru_cache(maxsize=16)
def _short_form(schema_text: str) -> ShortForm:
    schema = json.loads(schema_text)
    jsonschema_rs.validator_for(schema, offline=True)
    return ShortForm(schema)
