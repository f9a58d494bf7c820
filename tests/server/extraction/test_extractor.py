import json
from functools import reduce

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, field_validator

from formwork.server.errors import ApiError
from formwork.server.extraction.documents import Document
from formwork.server.extraction.examples import Examples
from formwork.server.extraction.labelled import Labelled
from formwork.server.extraction.records import ExtractionError
from formwork.server.extraction.schema import RecordSchema
from tests.server.extraction.files import pdf
from tests.server.extraction.model import ITEM, SCHEMA, Model, read

FILLER = "Nothing to see here.\n" * 40


def with_items(**keywords):
    items = {"anyOf": [{"type": "array", "items": ITEM, **keywords}, {"type": "null"}]}
    return SCHEMA | {"properties": SCHEMA["properties"] | {"items": items}}


def at(value, pointer):
    return reduce(lambda at, key: at[int(key) if key.isdigit() else key], pointer.split("/")[1:], value)


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(["item", "item", "twice", "filler"]), min_size=40, max_size=250),
    st.sampled_from(["\n", " ", "\n\n"]),
    st.integers(500, 1500),
)
def test_parts_give_the_record_that_the_whole_would(kinds, separator, context):
    lines = {
        "item": "- thing{0} 1{0}",
        "twice": "- pair{0} 2\n- pair{0} 2",
        "filler": "Some other words {0}.",
    }
    text = separator.join(lines[kind].format(f"{n:03}") for n, kind in enumerate(kinds)) + "\nName: Ada\n"

    record = Model(context).record(Document("a", text))

    assert record.value == read(text)[0]
    assert [item.pointer for item in record.evidence] == [item["pointer"] for item in read(text)[1]]
    for item in record.evidence:
        if item.span:
            assert (
                text[item.span.start : item.span.end] == item.span.text == str(at(record.value, item.pointer))
            )


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from(["- tape 1", "- tape 1", "- tape 2", "- saw", "...."]), min_size=60, max_size=300
    ),
    st.integers(400, 900),
    st.booleans(),
)
def test_every_line_that_the_document_repeats_is_kept(lines, context, with_spans):
    (model := Model(context)).finds_passages = with_spans
    text = "\n".join(lines)
    assert model.record(Document("a", text)).value == read(text)[0]


def test_the_most_confident_value_wins_and_null_loses_to_any():
    model = Model(context=600)
    text = f"Name: Ada\nTotal: 1!\n{FILLER}Total: 2!!!\n{FILLER}Total: 3!!\n- tea 1\n{FILLER}- tea 1"
    record = model.record(Document("a", text))
    assert len(model.bodies) > 3
    assert record.value == {"name": "Ada", "total": 2, "items": [{"what": "tea", "count": 1}] * 2}
    assert (record.evidence[1].confidence, record.evidence[1].span.start) == (0.8, text.index("2!!!"))


@pytest.mark.parametrize(
    ("schema", "kept"),
    [
        (with_items(), ["a", "b", "a"]),
        (with_items(uniqueItems=True), ["b", "a"]),
        (with_items(maxItems=1), ["b"]),
        (with_items(**{"not": {"minItems": 2}}), ["b"]),
    ],
)
def test_the_merged_record_is_valid(schema, kept):
    record = Model(context=600).record(Document("a", f"- a 1\n{FILLER}- b 2!!\n{FILLER}- a 1!"), schema)
    assert [item["what"] for item in record.value["items"]] == kept
    assert bool(record.error) == (len(kept) == 1)
    assert [item.span.text for item in record.evidence if item.pointer.endswith("what")] == kept


def test_a_reply_that_is_cut_off_is_split_if_its_text_is_long_and_else_an_error():
    text = "".join(f"- thing{n} 1\n{'.' * 60}\n" for n in range(20))
    assert len(Model().record(Document("a", text), fields={"max_tokens": 8}).value["items"]) == 20
    record = Model().record(Document("a", "- a - b - c"), fields={"max_tokens": 2})
    assert record.value is None and "cut off at 2 tokens. Raise max_tokens" in record.error


def test_images_are_sent_without_quotes_and_a_row_names_those_that_were_refused(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdf("Name: Ada", None, None))
    record = (model := Model()).record(Document("a", path=path), quote=True)
    assert (record.value["name"], record.value["total"], record.error) == ("Ada", 2, None)
    assert ["quote" in json.dumps(body) for body in model.bodies] == [True, False]

    def refuse_images(text):
        if text.startswith("Total"):
            raise ApiError("The image is too large.", "messages[1].content")

    model.before_reply = refuse_images
    record = model.record(Document("a", path=path))
    assert record.value["name"] == "Ada" and "without 2 image(s): The image is too large" in record.error


def test_a_refusal_that_every_document_would_get_ends_the_run():
    def refuse(text):
        raise ApiError("No such keyword.", "response_format", code="constraint_refused")

    (model := Model()).before_reply = refuse
    with pytest.raises(ExtractionError, match="No such keyword"):
        model.record(Document("a", "Name: Ada"))


def test_a_class_has_its_validators_run():
    class Bill(BaseModel):
        total: int

        @field_validator("total")
        @classmethod
        def positive(cls, total):
            assert total > 0, "a refund"
            return total

    assert Model().record(Document("a", "Total: 1"), Bill).error is None
    assert "total: Assertion failed, a refund" in Model().record(Document("a", "Total: -1"), Bill).error


def examples_of(texts, shots=None):
    rows = [Labelled("line 1", None, text, {"items": [], "total": 1, "name": text[:9]}) for text in texts]
    return Examples(rows, RecordSchema(SCHEMA), shots)


def test_the_nearest_examples_come_last_with_keys_in_declared_order():
    examples = examples_of(["my cards arrived", "exchange rates", "card is lost", "日本語の文章"], shots=2)
    (model := Model()).record(Document("a", "I lost my card"), examples=examples, instructions="Find it.")
    system, far, _, near, answer, document = (each["content"] for each in model.bodies[0]["messages"])
    assert (system, far, near, document) == ("Find it.", "my cards arrived", "card is lost", "I lost my card")
    assert answer == '{"name": "card is l", "total": 1, "items": []}'
    assert examples.nearest("これは日本語の文です", 1)[0].text == "日本語の文章"
    assert len(examples.nearest("", 2)) == 2


def test_a_small_set_is_one_shared_prefix_and_a_large_one_fits_its_budget():
    small = examples_of([f"text {n}" for n in range(20)])
    assert small.shown_for("text 3", 8000) == small.shown_for("other", 8000) == small.all
    large = examples_of([f"{n} " + "word " * 200 for n in range(20)])
    assert [len(large.shown_for("word", characters)) for characters in (500, 1500, 100_000)] == [0, 1, 2]


def test_an_example_must_follow_the_schema_but_may_have_null_for_an_optional_field():
    schema = RecordSchema(
        {"properties": {"a": {"type": "integer"}, "b": {"type": "string"}}, "required": ["a"]}
    )
    assert Examples([Labelled("line 1", None, "x", {"a": 1, "b": None})], schema).all[0].answer == '{"a": 1}'
    with pytest.raises(ExtractionError, match="line 4 does not follow the schema: a: "):
        Examples([Labelled("line 4", None, "x", {"a": "one"})], schema)
