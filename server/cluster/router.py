"""Plugs the routing policy into Ray Serve, which tracks the replicas and their queues."""

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from formwork.server.cluster.policy import Policy


class AffinityRouter(RequestRouter):
    def initialize_state(self, max_running: int) -> None:
        self._policy = Policy(max_running)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest
    ) -> list[list[RunningReplica]]:
        # Without this, Serve asks again in a busy loop when no replica has room.
        pending_request.routing_context.should_backoff = True
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        loads = {
            name: self.replica_queue_len_cache.get(replica.replica_id) or 0
            for name, replica in replicas.items()
        }
        self._policy.keep_only(replicas)
        return [[replicas[name]] for name in self._policy.rank(pending_request.args[0].affinity, loads)]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, _: object) -> None:
        self._policy.record(replica_id.unique_id, pending_request.args[0].affinity)
