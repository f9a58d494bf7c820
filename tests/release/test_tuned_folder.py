"""A tuned folder of format 1 keeps opening.

0.2.0 tuned third/tuned on `save_tiny_model`, as ./tiny. Its report.html is left out, since nothing reads it.
"""

import json
from pathlib import Path

import pytest

import formwork
from formwork.server.manifest import MANIFEST, read_manifest
from tests.engine.scripted import ScriptedRunner, believes, scripted_engine
from tests.server.harness import serving
from tests.server.scripting import Scripted, json_format
from tests.server.tuning.folder import save_tiny_model

TUNED = Path(__file__).with_name("third") / "tuned"
STORED = json.loads((TUNED / MANIFEST).read_text())


def test_it_opens_whole_and_extracts(tmp_path, monkeypatch):
    assert read_manifest(TUNED).model_dump(include=set(STORED)) == STORED
    monkeypatch.chdir(tmp_path)
    save_tiny_model(Path("tiny"))
    with formwork.LLM(tuned=TUNED, fused=False) as llm:
        (record,) = llm.extract(["Soup in Oslo"], progress=False)
    assert list(record.value) == ["dish", "city"]
    assert [(item.review is not None, item.uncertified) for item in record.evidence] == [(True, None)] * 2


@pytest.mark.parametrize(
    ("reply", "confidences"),
    [('{"dish":"Soup","city":"Oslo"}', [0.324, 0.416]), ('{"dish":"Soup"}', [0.324, 0.235])],
)
def test_its_calibration_means_what_it_meant(reply, confidences):
    """The figures are the stored weights applied by hand to a model that is certain."""
    runner = ScriptedRunner(believes({reply: 1}))
    with serving(scripted_engine(runner, lora=[f"a={TUNED}"])) as served:
        choice = Scripted(served, runner).choice(
            model="a",
            messages=[{"role": "user", "content": "Soup in Oslo"}],
            response_format=json_format(STORED["record_schema"]),
            evidence=True,
        )
    assert [item["confidence"] for item in choice["evidence"]] == pytest.approx(confidences, abs=0.002)
