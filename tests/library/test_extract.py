import json
from itertools import count, islice

import pytest
from pydantic import BaseModel

from formwork import LLM, AsyncLLM, ExtractionError, Quote
from tests.engine.scripted import says


class Order(BaseModel):
    dish: Quote


@pytest.fixture(autouse=True)
def names_the_last_dish(runner):
    def reply(prompt):
        text = prompt.rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]
        return json.dumps({"dish": text.split()[-1]})

    runner.script = says(reply)


def test_texts_rows_and_files_give_instances_with_evidence(tmp_path):
    (file := tmp_path / "order.html").write_text("<p>One <b>tart</b></p>")
    examples = [{"text": "Some tea", "expected": Order(dish="tea")}]
    with LLM() as llm:
        records = list(
            llm.extract(
                ["Café soup", {"id": "x", "text": "pie"}, file, str(file), None], Order, examples=examples
            )
        )
        (from_folder,) = llm.extract(str(tmp_path), Order.model_json_schema())

    assert [record.id for record in records] == [0, "x", str(file), 3, 4]
    assert [record.value for record in records] == [
        *(Order(dish=dish) for dish in ("soup", "pie", "tart")),
        None,
        None,
    ]
    assert "names a file" in records[3].error and "not NoneType" in records[4].error
    (evidence,) = records[0].evidence
    assert (evidence.pointer, evidence.span.start, evidence.span.text) == ("/dish", 5, "soup")
    assert 0.5 < evidence.confidence <= 1
    assert from_folder.value == {"dish": "tart"}


def test_an_endless_input_is_read_only_a_little_ahead():
    numbers = count()
    with LLM(max_running=2) as llm:
        records = list(islice(llm.extract((f"dish{n}" for n in numbers), Order), 3))
    assert [record.value.dish for record in records] == ["dish0", "dish1", "dish2"]
    assert next(numbers) < 25


async def test_a_text_longer_than_the_context_is_read_in_parts():
    text = " ".join(f"w{n}" for n in range(1200))
    async with AsyncLLM() as llm:
        (record,) = [record async for record in llm.extract([text], Order)]
        with pytest.raises(ExtractionError, match=r"minimum|maximum|admits"):
            await anext(llm.extract(["a"], {"type": "integer", "minimum": 2, "maximum": 1}))
    span = record.evidence[0].span
    assert text[span.start : span.end] == record.value.dish
