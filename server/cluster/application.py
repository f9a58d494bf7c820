"""Describes the cluster to Ray Serve, which places, scales and replaces its replicas."""

from typing import Any

from ray import serve
from ray.serve.config import AutoscalingConfig, RequestRouterConfig

from formwork.server.cluster.connection import live_nodes
from formwork.server.cluster.gateway import Gateway
from formwork.server.cluster.replica import Replica
from formwork.server.cluster.resources import replica_resources
from formwork.server.cluster.router import AffinityRouter
from formwork.server.cluster.settings import ClusterSettings

HEADROOM = 32
"""How many more requests Ray Serve may send a replica than its engine takes, so the engine gives the 429."""
GATEWAY_OUTLASTS_SECONDS = 10
"""How much longer the gateway runs than the replicas at shutdown, to tell their clients of the stop."""


def build(arguments: dict[str, Any]) -> serve.Application:
    """The entry point for a Serve config file, as KubeRay uses."""
    return application(ClusterSettings(**arguments))


def application(settings: ClusterSettings) -> serve.Application:
    capacity = settings.max_running + settings.max_waiting + HEADROOM
    logging = {"enable_access_log": False, "log_level": settings.log_level.upper()}
    replicas = serve.deployment(
        Replica,
        ray_actor_options=replica_resources(settings, live_nodes()),
        # Requests past `max_running` wait, so this adds replicas until none do.
        autoscaling_config=AutoscalingConfig(
            min_replicas=settings.replicas,
            max_replicas=settings.most_replicas,
            target_ongoing_requests=settings.max_running,
            look_back_period_s=15,
            upscale_delay_s=10,
        ),
        max_ongoing_requests=capacity,
        max_queued_requests=capacity,
        request_router_config=RequestRouterConfig(
            request_router_class=AffinityRouter, request_router_kwargs={"max_running": settings.max_running}
        ),
        health_check_period_s=2,
        max_constructor_retry_count=2,
        graceful_shutdown_timeout_s=settings.shutdown_seconds,
        logging_config=logging,
    )
    gateway = serve.deployment(
        serve.ingress()(Gateway),
        # On the head, so that the loss of a worker node touches only the requests that it was running.
        ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
        max_ongoing_requests=capacity * (settings.most_replicas + 2),
        graceful_shutdown_timeout_s=settings.shutdown_seconds + GATEWAY_OUTLASTS_SECONDS,
        logging_config=logging,
    )
    return gateway.bind(replicas.bind(settings), settings.affinity)
