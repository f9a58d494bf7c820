"""Joins a Ray cluster, or starts one that keeps to this machine."""

import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray.serve._private import replica

import formwork

LOOPBACK = "127.0.0.1"
LOCAL_NODE = {"include_dashboard": False, "resources": {"TPU": 0}}
"""Options for each local Ray node. They keep Ray from asking Google's metadata service for a TPU."""


@contextmanager
def loopback_only() -> Iterator[None]:
    """Makes the Ray nodes that start inside this block listen on loopback and contact nothing else.

    Ray's API server probes three clouds' metadata addresses even with usage statistics and the dashboard off.
    No setting stops that and Serve does not need the process, so it is not started. If a release of Ray
    renames what is patched, this raises before anything runs.
    """
    # Despite its name, the first variable makes Ray's address loopback on Linux too.
    environment = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch.dict(os.environ, environment),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(Node, "start_api_server"),
    ):
        yield


@contextmanager
def connect(address: str | None) -> Iterator[None]:
    """Connects to a Ray cluster for a block. Without an address, it starts a local Ray and then ends it."""
    with nullcontext() if address else loopback_only():
        # Workers import from the driver's folder first, where a formwork.py would hide this package.
        with chdir(Path(formwork.__file__).parents[1]):
            if address:
                ray.init(address)
            else:
                # Only small messages pass through the object store, which by default takes 30% of memory.
                ray.init("local", object_store_memory=2**29, **LOCAL_NODE)
        try:
            yield
        finally:
            ray.shutdown()


def live_nodes() -> list[dict[str, float]]:
    """Returns the resources of each live node of the Ray cluster."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def keep_replica_on_loopback() -> None:
    """Binds a Serve replica's gRPC port to loopback if its node is.

    Serve would open it on every interface.
    """
    if ray.util.get_node_ip_address() == LOOPBACK:
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda grpc_server, _: add_port(grpc_server, f"{LOOPBACK}:0")
