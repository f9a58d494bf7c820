import csv
import json
import random
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from typer.testing import CliRunner

import formwork
from formwork.server.cli.main import app
from formwork.server.extraction.records import ExtractionError
from formwork.server.manifest import read_manifest
from formwork.server.tuned.short_form import ShortForm
from formwork.server.tuning import calibration, training
from formwork.server.tuning.batches import Batches
from formwork.server.tuning.evaluation import Untuned
from formwork.server.tuning.rows import Row, labels_needed, split_rows
from formwork.server.tuning.variations import Variations
from formwork.server.tuning.workspace import Workspace
from tests.engine.scripted import load_tokenizer
from tests.model import MODEL
from tests.server.cli.conftest import files_limited_to
from tests.server.scripting import json_format
from tests.server.tuning.folder import SCHEMA, save_tiny_model, write_folder

EXAMPLES = Path(__file__).parents[3] / "examples"
ROWS = [
    {"text": f"{dish} in {city}", "expected": {"city": city, "dish": dish}}
    for dish in ("Soup", "Rice", "Pie", "Fish")
    for city in ("Oslo", "Rome", "Lima")
]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def on_one_thread():
    """torch's threads wait for each other by spinning, which takes minutes beside another test process."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(usual)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return str(save_tiny_model(tmp_path_factory.mktemp("tiny")))


def command(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)


def test_bad_labels_are_all_listed_before_any_training():
    Path("labels.csv").write_text(
        "text,item,quantity\nTwo pens,pens,two\nInk,,1\nTape,Tape,1\nClips,clips,1.5\n,Glue,1\n"
    )
    flags = "tune", "--examples=labels.csv", f"--schema={EXAMPLES / 'order.schema.json'}", "--output=out"
    result = command(*flags)
    assert result.exit_code == 2 and "line 2 of" in result.stderr and "line 5 of" in result.stderr
    assert "line 3 of labels.csv does not follow the schema" in result.stderr
    assert "line 6 of labels.csv has no text" in result.stderr
    Path("labels.csv").write_text("text,item\nTape,Tape\n")
    assert "at least 10" in command(*flags).stderr
    bad = [{"text": " ", "expected": {}}, *ROWS, {"text": "Pie", "expected": {"dish": 3}}]
    with pytest.raises(ExtractionError, match=r"examples\[0\] has no text\nexamples\[13\] does not follow"):
        formwork.tune(bad, SCHEMA, "out")
    assert [path.name for path in Path().iterdir()] == ["labels.csv"]


@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from(["{}", "{}!", " {} "]), st.booleans())),
    st.integers(),
)
def test_no_text_is_on_both_sides_of_the_split(repeats, seed):
    texts = [f"row {number}" for number in range(12)]
    texts += [layout.format(f"{'ROW' if upper else 'row'} {number}") for number, layout, upper in repeats]
    split = split_rows(
        [Row(str(index), text, text.strip(" !").lower()) for index, text in enumerate(texts)], seed
    )
    held_out = [row.record for row in split.held_out]
    assert len(set(held_out)) == len(held_out) >= 3
    assert set(held_out).isdisjoint(row.record for row in split.training)
    assert len(texts) - len(set(texts)) <= split.repeats == len(texts) - len(split.training) - len(held_out)


@given(st.integers())
def test_a_variation_is_labelled_as_its_text_says_and_keeps_each_value_with_its_type(seed):
    kinds = {"Oslo": "city", "Rome": "city", "Soup": "dish", "Rice pie": "dish"}
    rows = [
        Row("", f"{dish} in {city}", [{"name": dish, "kind": "dish"}, {"name": city, "kind": "city"}])
        for dish, city in (("Soup", "Oslo"), ("Rice pie", "Rome"))
    ]
    varied = Variations(rows, {"enum": ["city", "dish"]}).vary(rows[0], random.Random(seed))
    assert varied.text == " in ".join(item["name"] for item in varied.record)
    assert all(kinds[item["name"]] == item["kind"] for item in varied.record)


def test_texts_that_differ_in_a_number_are_no_repeats():
    rows = [Row("", f"pay {form}".format(n), n) for n in range(1, 10) for form in ("{}5", "{}.5", "-{}5")]
    assert split_rows(rows, 0).repeats == 0


@given(st.integers(3, 400))
def test_the_labels_that_the_report_asks_for_are_enough(held_out):
    rows = [Row("", str(number), number) for number in range(labels_needed(held_out))]
    assert len(split_rows(rows, 0).held_out) == held_out


def test_extract_refuses_a_precision_that_the_folder_was_not_certified_for(tmp_path):
    result = command(
        "extract", "in.csv", f"--tuned={write_folder(tmp_path)}", "--precision=0.99", "-o", "o.csv"
    )
    assert result.exit_code == 2 and "at a precision of 0.9:" in result.stderr


def test_calibration_corrects_a_model_that_is_too_sure():
    chance = random.Random(0)
    beliefs = [chance.uniform(0, 8) for _ in range(600)]
    cases = [
        calibration.Case(i // 3, {"prior": x}, chance.random() < 1 / (1 + 2.718 ** (3 - x)), False)
        for i, x in enumerate(beliefs)
    ]
    fitted = calibration.fit(cases, 0.9).calibration
    assert fitted.confidence({"prior": 3}) == pytest.approx(0.5, abs=0.07)
    assert fitted.needs_review(0.4) and not fitted.needs_review(0.95)
    assert calibration.fit(cases[:30], 0.9).calibration.threshold is None


def test_training_that_was_killed_goes_on_to_the_same_weights(tiny, monkeypatch):
    monkeypatch.setattr(training, "_SAVE_SECONDS", 0)
    rows = [Row(str(index), row["text"], row["expected"]) for index, row in enumerate(ROWS)]
    batches = Batches(tiny, rows, ShortForm(SCHEMA), seed=1)

    def train(output, stop_at=None):
        def on_step(progress):
            steps.append(progress.step)
            if progress.step == stop_at:
                raise KeyboardInterrupt

        steps, trainer = [], training.Trainer(tiny, torch.device("cpu"), seed=1)
        with Workspace(Path(output), "key") as workspace:
            trainer.train(batches, 5, 1e6, workspace, on_step)
            trainer.save(workspace.result)
            workspace.publish()
        return steps, load_file(f"{output}/adapter_model.safetensors")

    _, whole = train("whole")
    with pytest.raises(KeyboardInterrupt):
        train("killed", stop_at=3)
    assert not Path("killed").exists()
    steps, resumed = train("killed")
    assert steps == [4, 5] and all(
        torch.equal(whole[name], resumed[name]) and whole[name].any() for name in whole
    )


def test_a_full_disk_or_a_kill_leaves_the_earlier_folder_as_it_was(tiny, monkeypatch):
    (earlier := Path("out")).mkdir()
    (write_folder(earlier) / "notes.txt").write_text("mine")
    before = {path.name: path.read_bytes() for path in earlier.iterdir()}
    monkeypatch.setattr("formwork.server.tuning.plan.wanted_steps", lambda batches: 1)
    with files_limited_to(4096), pytest.raises(ExtractionError, match="Nothing there has changed"):
        formwork.tune(ROWS, SCHEMA, "out", model=tiny, minutes=0.5)
    assert {path.name: path.read_bytes() for path in earlier.iterdir()} == before

    # As a kill between the two renames leaves it.
    earlier.rename(".out.tuning/earlier")
    with Workspace(earlier, "key") as workspace:
        assert {path.name: path.read_bytes() for path in earlier.iterdir()} == before
        with pytest.raises(ExtractionError, match="another run"), Workspace(earlier, "key"):
            pass
        write_folder(workspace.result, prompt="New.")
        workspace.publish()
    assert (read_manifest(earlier).prompt, (earlier / "notes.txt").read_text()) == ("New.", "mine")
    with pytest.raises(ExtractionError, match="not a folder that `tune` wrote"):
        Workspace(Path(), "key")


@pytest.mark.slow
def test_the_loop_on_a_trained_model_and_peft_writes_what_the_server_does(monkeypatch):
    monkeypatch.setattr("formwork.server.tuning.run.Run._untuned", lambda run: Untuned(records=[]))
    monkeypatch.setattr("formwork.server.tuning.plan.wanted_steps", lambda batches: 12)
    Path("schema.json").write_text(json.dumps(SCHEMA))
    Path("labels.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    result = command(
        "tune", "--examples=labels.jsonl", "--schema=schema.json", "-o", "made", f"--model={MODEL}"
    )
    assert result.exit_code == 0 and "too few to certify" in result.stdout
    assert len({path.stat().st_mode for path in Path("made").iterdir()}) == 1
    assert list(read_manifest("made").digests) == ["adapter_model.safetensors"]
    assert Path("made/report.html").read_text().count("<img") == 4

    folder = str(Path("made").rename("moved").resolve())
    Path("in.csv").write_text("text\nPie in Rome\n")
    result = command("extract", "in.csv", f"--tuned={folder}", "-o", "out.csv")
    assert result.exit_code == 0 and "not certified" not in result.output
    (row,) = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert [row[name] for name in ("city", "dish", "time", "city.review")] == ["Rome", "Pie", "", "true"]

    trained = Row("", "Pie in Rome", {"city": "Rome", "dish": "Pie"})
    example = Batches(MODEL, [trained], ShortForm(SCHEMA), 0).example(trained)
    with formwork.LLM(tuned=folder) as llm:
        reply = llm.chat(trained.text, response_format=json_format(SCHEMA), token_origins=True)
    served = [each["text"] for each in reply.model_dump()["choices"][0]["token_origins"]]
    assert served == [load_tokenizer().decode(token) for token in example.reply[:-1]]
    assert reply.usage.prompt_tokens == len(example.prompt)
    model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    written = model.generate(torch.tensor([example.prompt]), max_new_tokens=20, do_sample=False)
    assert written[0, len(example.prompt) :].tolist() == example.reply


@pytest.mark.slow
def test_a_head_answers_a_pure_choice_where_it_beats_the_adapter(tiny, monkeypatch):
    monkeypatch.setattr("formwork.server.tuning.choices.ENCODER", "sentence-transformers/all-MiniLM-L6-v2")
    words = {
        "food": "soup bread cheese rice apples pasta cake stew",
        "tool": "hammer saw drill wrench pliers chisel spanner screwdriver",
    }
    rows = [
        {"text": f"Get the {word}", "expected": {"kind": kind}}
        for kind in words
        for word in words[kind].split()
    ]
    schema = {"type": "object", "properties": {"kind": {"enum": [*words]}}, "required": ["kind"]}
    monkeypatch.setattr("formwork.server.tuning.plan.wanted_steps", lambda batches: 1)
    report = formwork.tune(rows, schema, "out", model=tiny, minutes=0.5)
    assert report.uses_head and "no time to compare" in " ".join(report.sections()["Result"])
    with formwork.LLM(tiny) as llm:
        first, second = llm.extract(["A bowl of noodles", "An electric sander " * 200], tuned="out")
    assert (first.value, second.value) == ({"kind": "food"}, {"kind": "tool"})
    assert first.evidence[0].probabilities["food"] > 0.5 and first.evidence[0].review
