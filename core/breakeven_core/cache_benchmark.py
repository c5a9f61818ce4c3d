"""The `CacheBenchmark` resource: one run of `breakeven bench` in a cluster."""

from datetime import datetime
from typing import Literal

from pydantic import ConfigDict

from breakeven_core.benchmark import BenchSettings, BenchSummary
from breakeven_core.resources import Conditions, Duration, Metadata
from breakeven_core.settings import Schema
from breakeven_core.workload import ObjectName, admitted_if


class CacheBenchmarkSpec(BenchSettings):
    """Which model to measure, and the shape of the traffic. It cannot be changed."""

    model_config = ConfigDict(
        json_schema_extra=admitted_if(
            ("self == oldSelf", "a CacheBenchmark runs once: create another to change it"),
            (
                "!has(self.sharedTokens) || self.sharedTokens < self.promptTokens",
                "sharedTokens must be below promptTokens",
            ),
        )
    )

    served_model: ObjectName
    """The ServedModel, in the same namespace, whose engine settings and resources to use."""
    deadline: Duration = "2h"
    """How long the Job may take, waiting for a GPU included."""


class CacheBenchmarkStatus(Schema):
    """How far the run has come, and what it found."""

    phase: Literal["Waiting", "Running", "Succeeded", "Failed"] | None = None
    """The last two are final."""
    message: str | None = None
    """What it waits for, why it failed, or the result in a sentence."""
    completion_time: datetime | None = None
    """When it ended."""
    result: BenchSummary | None = None
    setup: str | None = None
    """A digest of the model, image and arguments. vLLM models with the same take this tax."""
    conditions: Conditions = []
    """`Complete` and `Failed`, as for a Job."""


class CacheBenchmark(Schema):
    """Measures a ServedModel's caching tax and benefit on an engine of its own."""

    api_version: Literal["breakeven.dev/v1alpha1"]
    kind: Literal["CacheBenchmark"]
    metadata: Metadata
    spec: CacheBenchmarkSpec
    status: CacheBenchmarkStatus = CacheBenchmarkStatus()
