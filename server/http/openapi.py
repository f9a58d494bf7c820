"""Describes request bodies in the OpenAPI document, which FastAPI can't do for routes that read their own."""

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from formwork.server.api.decisions.body import DecisionBody
from formwork.server.api.utilities import CheckBody, DetokenizeBody, TokenizeBody
from formwork.server.body import Json, Wire
from formwork.server.service import TRANSLATORS

_REFERENCE = "#/components/schemas/{model}"
_BODIES: list[type[Wire]] = [
    *(translator.BODY for translator in TRANSLATORS.values()),
    DecisionBody,
    CheckBody,
    TokenizeBody,
    DetokenizeBody,
]


def takes(body: type[Wire]) -> Json:
    schema = {"$ref": _REFERENCE.format(model=body.__name__)}
    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}},
        "responses": {"default": {"description": "An error"}},
    }


def document(app: FastAPI) -> Json:
    if app.openapi_schema is None:
        spec = get_openapi(title=app.title, version=app.version, routes=app.routes)
        _, schemas = models_json_schema([(body, "validation") for body in _BODIES], ref_template=_REFERENCE)
        spec.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        app.openapi_schema = spec
    return app.openapi_schema
