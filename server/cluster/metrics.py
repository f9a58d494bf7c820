"""Joins the replicas' metrics into one page."""

from collections.abc import Iterable, Mapping

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector


class _Labelled(Collector):
    def __init__(self, replicas: Mapping[str, Iterable[Metric]]) -> None:
        self._replicas = replicas

    def collect(self) -> Iterable[Metric]:
        joined: dict[str, Metric] = {}
        for replica, metrics in self._replicas.items():
            for metric in metrics:
                family = joined.setdefault(
                    metric.name, Metric(metric.name, metric.documentation, metric.type)
                )
                for sample in metric.samples:
                    family.add_sample(sample.name, {**sample.labels, "replica": replica}, sample.value)
        return joined.values()


def join_metrics(replicas: Mapping[str, Iterable[Metric]]) -> bytes:
    """Joins the replicas' metrics in Prometheus' text format, with a `replica` label on every sample."""
    return generate_latest(_Labelled(replicas))
