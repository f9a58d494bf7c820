import json

import openai
import pytest
from pydantic import BaseModel
from typer.testing import CliRunner

from formwork.engine.errors import ModelRefused
from formwork.engine.options import EngineOptions
from formwork.server.cli.main import app
from formwork.server.manifest import MANIFEST, read_manifest, weight_digests
from formwork.server.settings import EngineSettings
from formwork.server.tuned.adapter import load_tuned
from tests.engine.scripted import ScriptedRunner, believes, scripted_engine
from tests.model import MODEL
from tests.server.harness import serving
from tests.server.scripting import Scripted, events_of, json_format, refusal
from tests.server.tuning.folder import SCHEMA, write_folder

TEXT = "Soup in Oslo"
MESSAGES = [{"role": "system", "content": "Fill in the form."}, {"role": "user", "content": TEXT}]
BOOKING = {"model": "booker", "messages": MESSAGES, "response_format": json_format(SCHEMA)}
WHOLE = '{"city":"Oslo","dish":"Soup","time":null}'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("tuned"))
    runner = ScriptedRunner(
        believes({'{"dish":"Soup","city":"Oslo"}': 0.7, '{"dish":"Soup","time":"Oslo"}': 0.3})
    )
    with serving(scripted_engine(runner, lora=[f"booker={folder}"])) as served:
        yield Scripted(served, runner)


def test_a_request_gets_the_adapters_prompt_and_a_reply_with_its_nulls(server):
    assert server.choice(**BOOKING)["message"]["content"] == WHOLE
    assert (
        server.prompt
        == f"<|im_start|>system\nExtract.<|im_end|>\n<|im_start|>user\n{TEXT}<|im_end|>\n"
        + "<|im_start|>assistant\n"
    )
    chunks = events_of(server.chat(**BOOKING, stream=True))
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == WHOLE


def test_doubt_about_a_key_falls_on_its_value_and_on_the_null_that_it_nearly_filled(server):
    choice = server.choice(**BOOKING, evidence=True, logprobs=True)
    found = [(item["pointer"], item["confidence"], item["review"]) for item in choice["evidence"]]
    near = pytest.approx(0.7, abs=0.01)
    assert found == [
        ("/city", near, True),
        ("/dish", pytest.approx(1, abs=0.01), False),
        ("/time", near, True),
    ]
    assert not any(each["top_logprobs"] for each in choice["logprobs"]["content"])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": 0.5}, "a temperature above 0"),
        ({"presence_penalty": 0.1}, "penalties"),
        ({"logit_bias": {"5": -1}}, "logit_bias"),
        ({"structured_outputs": {"quote": True}}, "quote"),
        ({"structured_outputs": {"repair": False}}, "repair switched off"),
        ({"coalesce": False}, "coalesce switched off"),
        ({"truncate_prompt_tokens": 5000}, "truncate_prompt_tokens"),
    ],
)
def test_a_request_that_decodes_otherwise_than_the_calibration_needs_review_throughout(server, fields, cause):
    evidence = server.choice(**BOOKING, evidence=True, **fields)["evidence"]
    assert [item["review"] and cause in item["uncertified"] for item in evidence] == [True] * 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model": "other"}, "another base model than SmolLM2-135M-Instruct."),
        ({"revision": "abc"}, "another revision"),
        ({"quantize": "int4", "kv_cache_dtype": "fp8"}, "--quantize and --kv-cache-dtype fp8"),
        ({"chat_template": "mine.jinja"}, "--chat-template"),
        ({"repair": False}, "--no-repair"),
        ({"coalesce": False}, "--no-coalesce"),
    ],
)
def test_an_engine_that_differs_from_the_calibrations_is_named_at_the_start(tmp_path, caplog, options, cause):
    as_tuned = EngineOptions(model=MODEL, lora=[f"a={write_folder(tmp_path)}"])
    assert load_tuned(as_tuned)["a"].uncertified is None
    assert cause in load_tuned(as_tuned.model_copy(update=options))["a"].uncertified
    assert cause in caplog.text


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_extract_certifies_nothing_on_quantized_weights_and_says_why(tmp_path, monkeypatch, quantize):
    def load(settings):
        script = believes({'{"dish":"Soup","city":"Oslo"}': 1})
        return scripted_engine(script, lora=settings.lora, quantize=settings.quantize)

    hashed = []
    monkeypatch.setattr("formwork.server.cli.loading.load", load)
    monkeypatch.setattr("formwork.server.manifest.weight_digests", lambda folder: hashed.append(folder) or {})
    monkeypatch.chdir(write_folder(tmp_path))
    (tmp_path / "in.csv").write_text(f"text\n{TEXT}\n")
    flags = ["--quantize", quantize] if quantize else []
    result = CliRunner().invoke(app, ["extract", "in.csv", "--tuned=.", "-o", "out.jsonl", *flags])
    evidence = json.loads((tmp_path / "out.jsonl").read_text())["evidence"]
    assert [item["review"] for item in evidence] == [bool(quantize)] * 3
    assert ("not certified with --quantize" in result.stdout) == bool(quantize)
    assert len(hashed) == 1


def test_weights_that_were_not_copied_whole_are_refused(tmp_path):
    (weights := tmp_path / "adapter_model.safetensors").write_bytes(b"weights")
    write_folder(tmp_path, digests=weight_digests(tmp_path))
    assert EngineSettings().with_tuned(tmp_path)
    weights.write_bytes(b"weig\0\0\0")
    with pytest.raises(ModelRefused, match="copy the folder again"):
        EngineSettings().with_tuned(tmp_path)
    with pytest.raises(ValueError, match="copy the folder again"):
        EngineSettings(lora=[f"a={tmp_path}"])


def test_the_sdk_parses_a_reply_on_both_routes_with_no_other_setting(server):
    class Booking(BaseModel):
        city: str | None
        dish: str | None = None
        time: str | None

    client = openai.OpenAI(base_url=f"{server.http.base_url}/v1", api_key="none")
    chat = client.chat.completions.parse(model="booker", messages=MESSAGES, response_format=Booking)
    response = client.responses.parse(model="booker", input=TEXT, text_format=Booking)
    assert chat.choices[0].message.parsed == response.output_parsed == Booking.model_validate_json(WHOLE)
    assert server.requests[-1].sampling.greedy


def test_another_schema_is_refused_and_a_conversation_is_left_alone(server):
    other = SCHEMA | {"properties": SCHEMA["properties"] | {"time": {"type": "integer"}}}
    assert (
        "/properties/time/type"
        in refusal(server.chat(**BOOKING | {"response_format": json_format(other)}))["message"]
    )
    server.choice(
        **BOOKING | {"messages": [*MESSAGES, {"role": "assistant", "content": "{}"}, MESSAGES[1]]},
        max_tokens=2,
    )
    assert "Fill in the form." in server.prompt


def test_a_reply_that_is_cut_off_is_left_as_it_was_written(server):
    choice = server.choice(**BOOKING, max_tokens=7, evidence=True)
    assert choice["finish_reason"] == "length" and choice["message"]["content"].startswith('{"dish":"Soup"')
    assert [item["review"] for item in choice["evidence"]] == [True]


def test_a_folder_names_its_base_model_and_a_bad_one_its_fault(tmp_path):
    write_folder(tmp_path, revision="abc")
    assert EngineSettings(model=MODEL).with_tuned(tmp_path).revision == "abc"
    with pytest.raises(ModelRefused, match="two models are named 'tuned'"):
        EngineSettings(lora=["tuned=other"]).with_tuned(tmp_path)
    assert (
        EngineSettings(lora=[f"a={tmp_path}"]).model
        == EngineSettings().with_tuned(tmp_path).engine_options().model
        == MODEL
    )
    assert EngineSettings(model="other").with_tuned(tmp_path).model == "other"
    for text, fault in ({"format": 2}, "later release"), ({"format": 1}, "damaged: model"):
        (tmp_path / MANIFEST).write_text(json.dumps(text))
        with pytest.raises(ModelRefused, match=fault):
            read_manifest(tmp_path)
