"""The grammar of a reply that may call tools."""

import json
import re
from collections import Counter
from time import monotonic

import numpy as np

from formwork.grammar.backends import Backends, MatcherPool, Source, try_source
from formwork.grammar.constraints import NO_PARAMETERS, JsonSchema, Tool, ToolCalls
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.guides.closing import search_ending
from formwork.grammar.guides.guide import MatcherGrammar, MatcherGuide
from formwork.grammar.protocols import Bitmask
from formwork.grammar.schema import JsonWatcher, Plan, plan_schema
from formwork.grammar.tools.either import EitherMatcher
from formwork.grammar.tools.formats import FORMATS
from formwork.grammar.tools.guides import CallOrAnswerGuide, ToolGuide, telling_tokens
from formwork.grammar.tools.lark import tool_lark
from formwork.grammar.tools.watcher import ToolWatcher, about_tool

MAX_TOOLS = 512
MAX_PLANNING_SECONDS = 20

_NAME = re.compile(r"[\w.:/ -]{1,128}")


class ToolGrammar(MatcherGrammar):
    def __init__(self, constraint: ToolCalls, backends: Backends) -> None:
        _check_names(constraint.tools)
        plans = _plan_tools(constraint.tools, backends)
        answer = None if constraint.required else constraint.answer
        answer_plan = None if answer is None else plan_schema(answer, backends)
        self._markers = _special_markers(constraint, backends)
        self._call_starts: Bitmask | None = None
        """Where a call can be told from an answer by its first token."""
        super().__init__(self._compile(constraint, plans, answer_plan, backends), backends)
        watchers = {
            name: JsonWatcher(plan, backends) for name, plan in [*plans.items(), (None, answer_plan)] if plan
        }
        self._watcher = ToolWatcher(constraint, watchers)
        self.checked_on_close = (
            *(
                f"/tools/{index}/parameters{pointer}"
                for index, plan in enumerate(plans.values())
                for pointer in plan.checked_on_close
            ),
            *(answer_plan.checked_on_close if answer_plan else ()),
        )

    def plain_guide(self) -> MatcherGuide:
        if self._call_starts is None:
            return ToolGuide(self.pool, self.backends, self._watcher)
        return CallOrAnswerGuide(self.pool, self.backends, self._watcher, self._call_starts)

    def find_ending(self, guide: MatcherGuide, enough: int) -> list[int] | None:
        return search_ending(guide, enough, list(self._markers.values()))

    def _compile(
        self, constraint: ToolCalls, plans: dict[str, Plan], answer: Plan | None, backends: Backends
    ) -> MatcherPool:
        schemas = {name: json.dumps(plan.mask) for name, plan in plans.items()}
        try:
            # The worker's vocabulary has no special tokens, so it gets the markers as text.
            backends.workers.call(
                try_source, Source("llguidance", "lark", tool_lark(constraint, schemas, {}))
            )
        except ConstraintRefused as error:
            raise ConstraintRefused(f"The tools are too large together. Offer fewer. {error}") from None
        lark = tool_lark(constraint, schemas, self._markers)
        calls = backends.backend("llguidance").compile(Source("llguidance", "lark", lark))
        if answer is None:
            return backends.pool(calls)
        if not FORMATS[constraint.format].trigger.startswith("{"):
            # The table is built here, and not in the middle of a step.
            self._call_starts = np.empty_like(telling_tokens(backends.vocabulary))
            calls().fill_mask(self._call_starts)
        source = answer.source(backends.only)
        answers = backends.backend(source.backend).compile(source)
        return backends.pool(lambda: EitherMatcher(calls(), answers()))


def _check_names(tools: tuple[Tool, ...]) -> None:
    if not 1 <= len(tools) <= MAX_TOOLS:
        raise ConstraintRefused(f"A request may offer 1 to {MAX_TOOLS} tools, and this has {len(tools):,}.")
    for name, count in Counter(tool.name for tool in tools).items():
        if not _NAME.fullmatch(name):
            raise ConstraintRefused(
                f"The tool name {name[:140]!r} must be 1 to 128 letters, digits, spaces or any of `_-.:/`."
            )
        if count > 1:
            raise ConstraintRefused(f"{count} tools have the name `{name}`. Give each its own.")


def _plan_tools(tools: tuple[Tool, ...], backends: Backends) -> dict[str, Plan]:
    deadline = monotonic() + MAX_PLANNING_SECONDS
    plans = {}
    for tool in tools:
        if monotonic() > deadline:
            raise ConstraintRefused(f"The tools take more than {MAX_PLANNING_SECONDS} seconds to compile.")
        try:
            plans[tool.name] = _plan_arguments(tool.parameters, backends)
        except ConstraintRefused as error:
            raise about_tool(tool.name, error) from None
    return plans


def _plan_arguments(parameters: str, backends: Backends) -> Plan:
    """Arguments are an object, also where the schema doesn't say so."""
    plan = plan_schema(JsonSchema(parameters, strict=True), backends)
    if not _admits_only_objects(plan):
        schema = json.loads(parameters)
        if isinstance(schema, dict) and "object" in schema.get("type", "object"):
            narrowed = json.dumps(schema | {"type": "object"} if schema else NO_PARAMETERS)
            plan = plan_schema(JsonSchema(narrowed, strict=True), backends)
    if not _admits_only_objects(plan):
        raise ConstraintRefused('The schema must describe an object. Give it `"type": "object"`.', "", "type")
    return plan


def _admits_only_objects(plan: Plan) -> bool:
    root = plan.slots[plan.root]
    return all(form.type == "object" for form in root.forms) and all(isinstance(v, dict) for v in root.values)


def _special_markers(constraint: ToolCalls, backends: Backends) -> dict[str, int]:
    vocabulary = backends.vocabulary
    tokens = {
        marker: vocabulary.tokenizer.token_to_id(marker) for marker in FORMATS[constraint.format].markers
    }
    return {marker: token for marker, token in tokens.items() if token in vocabulary.special_tokens}
