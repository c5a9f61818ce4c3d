"""Engine settings, declared once. Flags, `spec.engine` and the reference all come from here."""

from typing import Annotated, Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field, StringConstraints, TypeAdapter
from pydantic.alias_generators import to_camel

SHARED_CACHE_PASSWORD_VARIABLE = "BREAKEVEN_SHARED_CACHE_PASSWORD"
# It has no room for a password, which would show in command lines and pod specs.
_STORE_URL = r"^rediss?://([^:@/?\s]+@)?[^@/?\s]+(/[0-9]*)?$"

Size = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,15}(\.[0-9]{1,6})?([KMGT]i|[kMGT])?$")]


def size_bytes(size: Size) -> int:
    return int(TypeAdapter(ByteSize).validate_python(f"{size}B"))


class Schema(BaseModel):
    """A model that users write by hand: camelCase keys, and no unknown field."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        use_attribute_docstrings=True,
    )


class EngineSettings(Schema):
    """How an engine runs its model."""

    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The type of the weights. `auto` is bfloat16 where the hardware is fast at it."""
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    """The type of cached keys and values. `auto` is `dtype`; `fp8` holds twice as many."""
    load_format: Literal["auto", "dummy"] = "auto"
    """`dummy` makes random weights from the config alone, for benchmarks."""
    max_model_len: int | None = Field(None, ge=2)
    """The most tokens in a prompt and its reply. By default, what the model and memory allow."""
    max_num_seqs: int = Field(256, ge=1, le=4096)
    """The most requests that run at once."""
    max_num_batched_tokens: int | None = Field(None, ge=1, le=131072)
    """The most tokens in one step. By default 8192 on a GPU and 1024 on a CPU."""
    block_size: Literal[16, 32, 64, 128] = 16
    """Tokens per cache block. A hit is a whole number of blocks."""
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1)
    """The share of the GPU's memory that the engine may use in all."""
    kv_cache_tokens: int | None = Field(None, ge=16)
    """The cache's usable capacity in tokens. By default it is sized from free memory."""
    host_cache_size: Size | None = None
    """Host memory for what the device's cache evicts, such as `64Gi`. By default, none."""
    disk_cache_path: str | None = Field(None, min_length=1, max_length=1024)
    """A folder for a cache that outlives the engine. Engines may share one. By default, none."""
    disk_cache_size: Size = "32Gi"
    """The most that the folder may hold."""
    shared_cache_url: str | None = Field(None, pattern=_STORE_URL, max_length=512)
    """A Valkey or Redis server for all replicas: `redis[s]://[USER@]HOST[:PORT][/DB]`."""

    def as_flags(self) -> list[str]:
        """The `breakeven engine` flags that give these settings."""
        changed = self.model_dump(by_alias=False, exclude_defaults=True)
        return [f"--{name.replace('_', '-')}={value}" for name, value in changed.items()]
