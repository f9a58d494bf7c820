"""Validates a request's tools, and analyses each one's parameter schema for compiling."""

import json
import re
from collections import Counter
from dataclasses import replace
from time import monotonic

from formwork.grammar.backends import Backends
from formwork.grammar.constraints import NO_PARAMETERS, JsonSchema, Tool, ToolCalls
from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.schema.plan import Plan, plan_schema
from formwork.grammar.tools.checker import about_tool
from formwork.grammar.tools.formats import FORMATS

MAX_TOOLS = 512
MAX_PLANNING_SECONDS = 20

_NAME = re.compile(r"[\w.:/ -]{1,128}")


def plan_tools(constraint: ToolCalls, backends: Backends) -> dict[str, Plan]:
    _check_names(constraint.tools)
    key_order = constraint.key_order
    if key_order == "auto" and FORMATS[constraint.format].sorts_keys:
        key_order = "any"
    deadline = monotonic() + MAX_PLANNING_SECONDS
    plans = {}
    for tool in constraint.tools:
        if monotonic() > deadline:
            raise ConstraintRefused(f"The tools take more than {MAX_PLANNING_SECONDS} seconds to compile.")
        schema = JsonSchema(
            tool.parameters,
            strict=True,
            key_order=key_order,
            quote=constraint.quote,
            open_if_empty=not tool.strict,
        )
        try:
            plans[tool.name] = _plan_arguments(schema, backends)
        except ConstraintRefused as error:
            raise about_tool(tool.name, error) from None
    return plans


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


def _plan_arguments(arguments: JsonSchema, backends: Backends) -> Plan:
    """Analyses the schema of a tool's arguments, narrowed to an object: an empty one if it declares none."""
    plan = plan_schema(arguments, backends)
    schema = json.loads(arguments.text)
    if isinstance(schema, dict) and "object" in schema.get("type", "object"):
        takes_nothing = schema.get("properties") == {}
        if takes_nothing or not _admits_only_objects(plan):
            narrowed = json.dumps(schema | {"type": "object"} if schema else NO_PARAMETERS)
            is_open = arguments.open_if_empty and not takes_nothing
            plan = plan_schema(replace(arguments, text=narrowed, open_if_empty=is_open), backends)
    if not _admits_only_objects(plan):
        raise ConstraintRefused('The schema must describe an object. Give it `"type": "object"`.', "", "type")
    return plan


def _admits_only_objects(plan: Plan) -> bool:
    root = plan.slots[plan.root]
    return all(form.type == "object" for form in root.forms) and all(isinstance(v, dict) for v in root.values)
