"""What each replica asks Ray for."""

import math
from collections.abc import Mapping, Sequence

from formwork.server.cluster.settings import ClusterSettings

Resources = Mapping[str, float]


def replica_resources(settings: ClusterSettings, nodes: Sequence[Resources]) -> dict[str, float]:
    """The resources that each replica asks Ray for. Ray also takes its thread count from its CPUs."""
    gpus = settings.gpus_per_replica
    if gpus is None:
        on_gpu = settings.device.startswith("cuda") or (
            settings.device == "auto" and _total(nodes, "GPU") > 0
        )
        gpus = settings.tensor_parallel if on_gpu else 0
    hosts = [node for node in nodes if node.get("CPU") and node.get("GPU", 0) >= gpus]
    return {
        "num_cpus": settings.cpus_per_replica or _cpu_share(hosts, settings.most_replicas),
        "num_gpus": gpus,
    }


def shortage(settings: ClusterSettings, nodes: Sequence[Resources]) -> str | None:
    """Returns why the cluster's nodes have no room for the first replicas, or None if they have."""
    wanted = replica_resources(settings, nodes)
    for name, each in (("CPU", wanted["num_cpus"]), ("GPU", wanted["num_gpus"])):
        if settings.replicas * each > (total := _total(nodes, name)):
            return (
                f"{settings.replicas} replicas of {each:g} {name}s each don't fit in the cluster's {total:g}."
            )
    return None


def _cpu_share(hosts: Sequence[Resources], replicas: int) -> float:
    if not hosts:
        return 1
    share = min(host["CPU"] for host in hosts) / math.ceil(replicas / len(hosts))
    # Ray takes fractions only below one.
    return math.floor(share) or math.floor(share * 1000) / 1000


def _total(nodes: Sequence[Resources], name: str) -> float:
    return sum(node.get(name, 0) for node in nodes)
