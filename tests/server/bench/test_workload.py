import json

import pytest

from formwork.server.bench.builtin import builtin_workload
from formwork.server.bench.workload import BenchError, load_workload

ROW = {"name": "é", "messages": [{"role": "user", "content": "a\u2028b"}], "schema": {}, "expected": 1}
LINE = json.dumps(ROW, ensure_ascii=False).encode()


@pytest.mark.parametrize(
    "data",
    [
        LINE + b"\n" + LINE,
        LINE + b"\r" + LINE,
        b"\xef\xbb\xbf" + LINE + b"\r\n\xef\xbb\xbf" + LINE + b"\r\n",
        b"\xef\xbb\xbf\n  " + LINE + b" \n\t\n" + LINE + b"\n\n",
    ],
)
def test_a_file_is_read_as_people_save_it(tmp_path, data):
    (tmp_path / "w.jsonl").write_bytes(data)
    assert [case.model_dump(by_alias=True) for case in load_workload(tmp_path / "w.jsonl")] == [ROW, ROW]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{", "line 3 is not valid JSON"),
        (b'{"a": NaN}', "line 3 is not valid JSON: expected value at column 7, at 'NaN}'"),
        (b"[]", "line 3 is not a JSON object"),
        (b'{"a": ' + b"[" * 100_000, "line 3 is not valid JSON: nested more than 200 levels deep"),
        (LINE.decode().encode("utf-16"), "line 3 is not UTF-8"),
        (b'{"messages": []}', "line 3: messages"),
        (json.dumps(ROW | {"Schema": {}}).encode(), "line 3: Schema"),
        (json.dumps(ROW | {"schema": {"type": "text"}}).encode(), "line 3: schema"),
        (json.dumps(ROW | {"schema": {"$ref": "other.json"}}).encode(), "line 3: schema"),
        (json.dumps(ROW | {"schema": None}).encode(), "line 3: expected"),
    ],
    ids=range(10),
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, cause):
    (tmp_path / "w.jsonl").write_bytes(LINE + b"\n\n" + line)
    with pytest.raises(BenchError, match=cause):
        load_workload(tmp_path / "w.jsonl")


def test_the_built_in_workload_is_repeatable_distinct_and_answerable():
    cases = builtin_workload(200)
    assert cases[:32] == builtin_workload()
    assert len({case.messages[-1]["content"] for case in cases}) == 200
    for case in cases:
        assert case.validator().is_valid(case.expected)
        stated = [value for key, value in case.expected.items() if key != "breakfast"]
        assert all(str(value) in case.messages[-1]["content"] for value in stated)
