"""What only one runtime can honour. The API server and `breakeven up` refuse the rest alike."""

from collections.abc import Iterator
from functools import reduce
from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, Field, StringConstraints, field_validator

from breakeven_core.errors import ConfigError
from breakeven_core.settings import EngineSettings, Schema
from breakeven_core.vllm import RESERVED_FLAGS, check_arguments
from breakeven_core.workload import admitted_if


def _reserved_flag_checks() -> Iterator[tuple[str, str]]:
    """The API server catches the usual spellings. `check_arguments` also knows abbreviations."""
    for why in dict.fromkeys(RESERVED_FLAGS.values()):
        flags = [flag for flag, reason in RESERVED_FLAGS.items() if reason == why]
        pattern = "|".join(flags).replace("-", "[-_]")
        rule = f"!has(self.args) || !self.args.exists(a, a.matches('^--({pattern})([=.]|$)'))"
        yield rule, f"args may not hold {', '.join(f'--{flag}' for flag in flags)}: {why}"


class VllmSpec(Schema):
    """Settings for `runtime: VLLM`. `image` names vLLM's image."""

    model_config = ConfigDict(json_schema_extra=admitted_if(*_reserved_flag_checks()))

    args: list[Annotated[str, StringConstraints(max_length=2048)]] = Field([], max_length=64)
    """More arguments for `vllm serve`, such as `--quantization=awq`."""

    @field_validator("args")
    @classmethod
    def _stay_behind_the_adapter(cls, args: list[str]) -> list[str]:
        try:
            check_arguments(args)
        except ConfigError as error:
            raise ValueError(str(error)) from None
        return args


class _Only(NamedTuple):
    field: str
    runtime: str
    advice: str = ""
    default: str | None = None
    """For a field that the API server fills in: the value that asks for nothing."""

    @property
    def message(self) -> str:
        return f"{self.field} needs runtime: {self.runtime}{self.advice}"

    @property
    def rule(self) -> str:
        unset = f"!has(self.{self.field})"
        if self.default is not None:
            unset += f" || self.{self.field} == {self.default!r}"
        return f"self.runtime == '{self.runtime}' || {unset}"


_RULES = (
    _Only("vllm", "VLLM"),
    _Only("pinnedPrefixes", "Breakeven", ": vLLM cannot keep a prefix from being evicted"),
    _Only("engine.kvCacheTokens", "Breakeven", ": give vLLM --kv-cache-memory-bytes in vllm.args"),
    _Only("engine.hostCacheSize", "Breakeven", ": give vLLM --kv-offloading-size in vllm.args"),
    _Only("engine.diskCachePath", "Breakeven"),
    _Only("engine.diskCacheSize", "Breakeven", default=EngineSettings().disk_cache_size),
    _Only("engine.sharedCacheUrl", "Breakeven"),
    _Only("diskCacheVolume", "Breakeven"),
    _Only("sharedCacheSecret", "Breakeven"),
)
_ONE_GPU = "gpus above 1 needs runtime: VLLM, since Breakeven's engine runs on one GPU"

RUNTIME_CHECKS = (
    *((only.rule, only.message) for only in _RULES),
    ("self.runtime == 'VLLM' || self.gpus <= 1", _ONE_GPU),
)
"""For the API server."""


def unhonoured(spec: dict[str, Any]) -> Iterator[str]:
    """The same checks, on a spec as YAML spells it, with its defaults."""
    for only in _RULES:
        value: Any = reduce(dict.__getitem__, only.field.split("."), spec)
        if spec["runtime"] != only.runtime and value not in (None, [], only.default):
            yield only.message
    if spec["runtime"] != "VLLM" and spec["gpus"] > 1:
        yield _ONE_GPU
