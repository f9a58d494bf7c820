import pytest

from formwork.server.bench.report import Reply, score
from formwork.server.bench.workload import Case

FREE = Case(messages=[{"role": "user", "content": "Hello"}])


def test_percentiles_leave_out_requests_that_were_not_answered():
    replies = [Reply(seconds=n, tokens=2) for n in range(101)] + [Reply(error="HTTP 429")] * 99
    report = score([FREE] * 200, replies, model="m", concurrency=1, seconds=10)
    assert (report.latency.p50, report.latency.p90, report.latency.p99) == pytest.approx((50, 90, 99))
    assert (report.docs_per_s, report.tokens_per_s, report.tokens_per_doc) == (10.1, 20.2, 2)


def test_f1_ignores_nulls_and_order_and_charges_for_extra_and_missing_values():
    expected = {"a": "x", "b": None, "c": None, "items": [{"k": 1, "v": 2}, "y"]}
    case = Case(messages=FREE.messages, schema={"type": "object"}, expected=expected)
    replies = [Reply('{"a": "x", "b": "extra", "c": null, "items": ["y", {"v": 2, "k": 1}]}'), Reply("[]")]
    report = score([case] * 2, replies, model="m", concurrency=1, seconds=1)
    assert report.f1 == pytest.approx(2 * 3 / (4 + 6))
