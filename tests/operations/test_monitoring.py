import json
import math
import re

import pytest

from tests.operations.tools import DOCKER, ROOT, needs, run

DASHBOARD = json.loads((DOCKER / "grafana/dashboards/formwork.json").read_text())
QUERIES = {
    f"{panel['title']}: {target['legendFormat']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}
ALERTS = (DOCKER / "prometheus/alerts.yml").read_text()
MANUAL = ROOT / "docs/operations.md"


@needs("promtool")
def test_metrics_pass_the_linter(soaked):
    run("promtool", "check", "metrics", stdin=soaked.metrics_page)


@needs("promtool")
def test_the_configuration_is_valid_and_alerts_fire_when_they_should():
    run("promtool", "check", "config", DOCKER / "prometheus/prometheus.yml")
    run("promtool", "test", "rules", DOCKER / "prometheus/alerts.test.yml")


@needs("prometheus")
@pytest.mark.parametrize("name", QUERIES)
def test_dashboard_query_returns_data(soaked, name):
    values = soaked.query(QUERIES[name].replace("$instance", ".+").replace("$__rate_interval", "5m"))
    assert values
    assert all(map(math.isfinite, values))


def test_alerts_watch_series_that_exist(soaked):
    for name in re.findall(r"formwork_\w+", ALERTS):
        assert re.search(rf"^{name}\b", soaked.metrics_page, re.MULTILINE), name
    codes = {code for codes in re.findall(r'code=~?"(.*?)"', ALERTS) for code in codes.split("|")}
    assert codes - set(re.findall(r'code="(\w+)"', soaked.metrics_page)) == {"replica_lost"}


def test_every_alert_is_tested_and_explained():
    alerts = set(re.findall(r"alert: (\w+)", ALERTS))
    assert alerts == set(re.findall(r"alertname: (\w+)", (DOCKER / "prometheus/alerts.test.yml").read_text()))
    assert alerts == set(re.findall(r"`(Formwork\w+)`", MANUAL.read_text()))


def test_every_metric_is_explained_and_drawn(soaked):
    names = re.findall(r"^# TYPE formwork_(\w+)", soaked.metrics_page, re.MULTILINE)
    assert names
    assert [name for name in names if f"`{name}`" not in MANUAL.read_text()] == []
    assert [name for name in names if not any(name in query for query in QUERIES.values())] == []
