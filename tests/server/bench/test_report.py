import pytest

from formwork.server.bench.report import Reply, score
from formwork.server.bench.workload import Case

FREE = Case(messages=[{"role": "user", "content": "Hello"}])


def test_percentiles_leave_out_requests_that_were_not_answered():
    replies = [Reply(seconds=n, tokens=2) for n in range(101)] + [Reply(error="HTTP 429")] * 99
    report = score([FREE] * 200, replies, model="m", concurrency=1, seconds=10)
    assert (report.latency.p50, report.latency.p90, report.latency.p99) == pytest.approx((50, 90, 99))
    assert (report.docs_per_s, report.tokens_per_s, report.tokens_per_doc) == (10.1, 20.2, 2)
