"""The settings that a cluster has on top of a single server's."""

from typing import Self

from pydantic import Field, model_validator

from formwork.engine.options import EngineOptions
from formwork.server.settings import Settings


class ClusterSettings(Settings):
    port: int = Field(8000, ge=1, le=65535, description="The port to listen on.")
    address: str | None = Field(
        None,
        description="The Ray cluster to join: auto or HOST:PORT. By default, one starts on this machine.",
    )
    replicas: int = Field(1, ge=1, description="How many engines to run, at least.")
    max_replicas: int | None = Field(
        None, ge=1, description="Add engines up to this many while requests queue."
    )
    cpus_per_replica: float | None = Field(
        None, gt=0, description="By default, an equal share of the smallest node."
    )
    gpus_per_replica: float | None = Field(
        None, ge=0, description="By default, --tensor-parallel if the cluster has GPUs."
    )
    affinity: bool = Field(
        True, description="Prefer the replica that holds the schema or the prompt's prefix."
    )

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.most_replicas < self.replicas:
            raise ValueError("--max-replicas must be at least --replicas")
        return self

    def engine_options(self) -> EngineOptions:
        """Returns a replica's engine options.

        `max_running` is fixed, since the router and autoscaler rely on it.
        """
        return super().engine_options().model_copy(update={"max_running": self.max_running})

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.replicas
