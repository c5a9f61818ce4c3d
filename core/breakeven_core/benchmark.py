"""What the three-arm benchmark is asked, and what it answers, in a file or a custom resource."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from breakeven_core.settings import Schema


class BenchSettings(Schema):
    """The shape of the benchmark's traffic."""

    prompt_tokens: int = Field(1024, ge=32, le=1 << 20)
    """The length of each prompt."""
    output_tokens: int = Field(32, ge=1, le=1 << 16)
    """The length of each reply."""
    shared_tokens: int | None = Field(None, ge=1, le=1 << 20)
    """How much of each prompt is shared in the arm with reuse. By default, seven eighths."""
    concurrency: list[Annotated[int, Field(ge=1, le=4096)]] = Field(
        [1, 8], min_length=1, max_length=6
    )
    """How many requests run at once. Each value gets its own result."""
    requests_per_stream: int = Field(1, ge=1, le=1000)
    """How many requests each stream sends in each arm of a round."""
    rounds: int = Field(6, ge=3, le=1000)
    """How many times the arms are compared. Four times as many halve the intervals."""

    def as_flags(self) -> list[str]:
        """The `breakeven bench` flags that give these settings."""
        changed = self.model_dump(by_alias=False, exclude_defaults=True)
        return [
            f"--{name.replace('_', '-')}={value}"
            for name, values in changed.items()
            for value in (values if isinstance(values, list) else [values])
        ]


class Interval(Schema):
    """An estimate, with its 95% confidence interval."""

    value: float
    """The estimate."""
    low: float
    """The lower end."""
    high: float | None = None
    """The upper end. It is left out if there is none."""


class Effect(Schema):
    """What caching does to one objective."""

    tax: Interval
    """The extra time with caching on and no hits, as a share of the time with it off."""
    benefit: Interval
    """The share of the time with caching on that the hits save."""
    break_even_hit_rate: Interval | None = None
    """The hit rate above which caching pays. It is left out if hits showed no benefit."""
    verdict: Literal["TaxMeasured", "TaxWithinNoise", "ControlFailed"]
    """`ControlFailed`: two arms with caching off differed, so something else moved the times."""


class BenchResult(Schema):
    """The result at one concurrency."""

    concurrency: int
    """How many requests ran at once."""
    hit_rate: float
    """The share of prompt tokens that hit in the arm with reuse."""
    throughput: Effect
    """On the time that all the work took."""
    ttft: Effect
    """On the mean time to first token."""


class Prices(Schema):
    """The cost model with caching off: seconds of engine time per unit of work."""

    model_config = ConfigDict(alias_generator=None)  # the names are `CostModel`'s

    step: float = Field(ge=0)
    """Per step."""
    prefill_token: float = Field(ge=0)
    """Per prompt token."""
    prefill_pair: float = Field(ge=0)
    """Per pair of prompt tokens that attention visits."""
    decode_token: float = Field(ge=0)
    """Per generated token."""
    decode_pair: float = Field(ge=0)
    """Per token of context that a generated token attends to."""


class BenchSummary(Schema):
    """What caching costs and saves."""

    version: int = 1
    """The version of this format."""
    device: str
    """The hardware and number type that ran the model."""
    message: str
    """The result at the highest concurrency, in a sentence."""
    results: list[BenchResult]
    """One for each concurrency."""
    cost: Prices | None = None
