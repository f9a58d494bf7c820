"""A tuned folder without weights, for a scripted model."""

from formwork.server.manifest import Calibration, Manifest
from tests.model import MODEL

TEXT_OR_NULL = {"type": ["string", "null"]}
SCHEMA = {
    "type": "object",
    "properties": {
        "city": TEXT_OR_NULL,
        "dish": TEXT_OR_NULL | {"description": "What to eat"},
        "time": TEXT_OR_NULL,
    },
    "required": ["city", "dish", "time"],
}


def write_folder(path, **fields):
    plain = Calibration(bias=0, weights={"prior": 1}, threshold=0.9)
    defaults = {"model": MODEL, "record_schema": SCHEMA, "prompt": "Extract.", "precision": 0.9}
    Manifest(**defaults | {"values": plain, "nulls": plain} | fields).write(path)
    return path
