"""Retrieving and deleting a stored response."""

from pydantic_core import from_json

from formwork.server.api.store import Store
from formwork.server.body import Json
from formwork.server.errors import ApiError

ONLY_RECENT = "Only recent responses are kept, in memory."


def retrieve(store: Store, response_id: str) -> Json:
    stored = store.get(response_id)
    if not (stored and stored.response):
        message = f"The response `{response_id[:100]}` is not found. {ONLY_RECENT}"
        raise ApiError(message, "response_id", status=404, code="not_found")
    return from_json(stored.response)


def delete(store: Store, response_id: str) -> Json:
    for item in retrieve(store, response_id)["output"]:
        store.delete(item["id"])
    store.delete(response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}
