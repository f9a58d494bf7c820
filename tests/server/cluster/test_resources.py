import pytest

from formwork.server.cluster.resources import replica_resources, shortage
from formwork.server.cluster.settings import ClusterSettings

GPU_NODES = [{"CPU": 2}, {"CPU": 32, "GPU": 4}]


@pytest.mark.parametrize(
    ("flags", "nodes", "cpus", "gpus"),
    [
        ({"replicas": 2}, [{"CPU": 9}], 4, 0),
        ({"replicas": 1, "max_replicas": 3}, [{"CPU": 2}], 0.666, 0),
        ({"replicas": 3}, [{}, {"CPU": 8}, {"CPU": 8}], 4, 0),
        ({"replicas": 4}, GPU_NODES, 8, 1),
        ({"replicas": 2, "tensor_parallel": 2}, GPU_NODES, 16, 2),
        ({"replicas": 2, "device": "cpu"}, GPU_NODES, 2, 0),
        ({"cpus_per_replica": 3, "gpus_per_replica": 0.5}, GPU_NODES, 3, 0.5),
    ],
)
def test_replicas_share_the_nodes(flags, nodes, cpus, gpus):
    settings = ClusterSettings(**flags)
    assert replica_resources(settings, nodes) == {"num_cpus": cpus, "num_gpus": gpus}
    assert shortage(settings, nodes) is None


def test_a_shortage_is_named():
    assert "5 replicas of 1 GPUs each don't fit" in shortage(ClusterSettings(replicas=5), GPU_NODES)
    assert "GPUs" in shortage(ClusterSettings(device="cuda"), [{"CPU": 8}])
    assert "CPUs" in shortage(ClusterSettings(replicas=2, cpus_per_replica=8), [{"CPU": 8}])
