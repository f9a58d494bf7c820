import httpx
import pytest

from benchmarks.soak.cases import CHAT, TOWN, Case, conforms
from benchmarks.soak.judge import Fault, judge
from benchmarks.soak.server import take_census
from benchmarks.soak.stores import FILLERS, NEVER_FULL


def test_every_request_gets_a_right_answer_or_a_clear_refusal_and_nothing_stays_held(soaked):
    assert soaked.report.faults == []
    assert len({kind for kind, outcome in soaked.report.outcomes if outcome == "right"}) >= 15


def test_the_soak_really_strains_the_server(soaked):
    assert soaked.report.overloaded > 0
    assert soaked.report.outcomes["leaving", "left"] > 0
    assert soaked.report.outcomes["malformed", "refused"] > 0
    for kind in ("damaged file", "wrong key", "another key's response"):
        assert soaked.report.outcomes[kind, "refused"] > 0
    assert any(kind.startswith("file") and outcome == "right" for kind, outcome in soaked.report.outcomes)
    assert soaked.server.metric("num_preemptions_total") > 0


def test_every_bounded_store_has_requests_that_fill_it_or_a_reason(soaked):
    filled = {store for filler in FILLERS for store in filler.stores}
    assert take_census(soaked.server).stores.keys() - NEVER_FULL.keys() == filled


@pytest.mark.parametrize("filler", FILLERS, ids=lambda filler: filler.stores[0])
def test_a_filler_adds_to_its_stores(soaked, filler):
    faults, before = len(soaked.report.faults), take_census(soaked.server)
    soaked.soak.fill(filler._replace(batch=min(filler.batch, 4)))
    after = take_census(soaked.server)
    assert soaked.report.faults[faults:] == []
    for store in filler.stores:
        assert after.is_full(store) or after.stores[store] > before.stores[store], store


def answer(content, reason="stop", **more):
    choice = {"index": 0, "message": {"content": content}, "finish_reason": reason, **more}
    return httpx.Response(200, json={"choices": [choice]})


def refusal(status):
    return httpx.Response(status, json={"error": {"message": "No.", "code": "invalid_value"}})


GOOD = Case("schema", CHAT, {}, conforms(TOWN), may_be_cut=True)
QUOTE = Case("quote", CHAT, {"evidence": True, "messages": [{"content": "To Oslo"}]}, len)
MALFORMED = Case("malformed", CHAT, b"")


@pytest.mark.parametrize(
    ("case", "response"),
    [
        (GOOD, answer('{"town": "Oslo"}')),
        (GOOD, answer('{"town": "Os')),
        (GOOD, answer('{"town": "Oslo", "coastal": true}', reason=None)),
        (QUOTE, answer('{"town": "Oslo"}', evidence=[])),
        (QUOTE, answer('{"town": "Oslo"}', evidence=[{"pointer": "/town", "confidence": 1, "span": None}])),
        (GOOD, refusal(400)),
        (GOOD, refusal(429)),
        (MALFORMED, refusal(500)),
        (MALFORMED, httpx.Response(400, text="Bad request")),
        (MALFORMED, answer("Hello")),
    ],
)
def test_the_judge_notices_faults(case, response):
    with pytest.raises(Fault):
        judge(case, response)
