"""How vLLM and its adapter are started, the same in a pod and on one machine."""

import json
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from breakeven_core.errors import ConfigError

if TYPE_CHECKING:
    from breakeven_core.resources import ServedModelSpec

# The sockets between vLLM's own processes stay on loopback, as its API does. It has no key.
ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_SERVER_DEV_MODE": "0",
    "VLLM_API_KEY": "",
    "VLLM_NO_USAGE_STATS": "1",
}

_SHORT_FLAGS = {
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-pcp": "prefill-context-parallel-size",
    "-dp": "data-parallel-size",
    "-dpn": "data-parallel-rank",
    "-dpr": "data-parallel-start-rank",
    "-dpa": "data-parallel-address",
    "-dph": "data-parallel-hybrid-lb",
    "-dpe": "data-parallel-external-lb",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-n": "nnodes",
    "-r": "node-rank",
    "-h": "help",
}
_RESERVED_FOR = {
    "vLLM listens on loopback, behind the adapter": (
        "host port uds root-path https ssl-keyfile ssl-certfile ssl-ca-certs grpc grpc-port"
    ),
    "the router checks the keys": "api-key",
    "spec.caching.mode sets it": "enable-prefix-caching no-enable-prefix-caching",
    "spec.model, spec.revision and spec.servedNames set it": "model revision served-model-name",
    "spec.drainTimeout sets it": "shutdown-timeout",
    "the adapter needs vLLM's events, metrics and usage": (
        "kv-events-config disable-log-stats no-enable-prompt-tokens-details"
    ),
    "it runs code from the model's repository": "trust-remote-code",
    "a file's arguments cannot be checked; list them here": "config",
    "vLLM would not serve": "help headless",
    "a replica is one pod, with all of its ranks": (
        "nnodes node-rank master-addr data-parallel-rank data-parallel-start-rank "
        "data-parallel-address data-parallel-hybrid-lb data-parallel-external-lb "
        "data-parallel-multi-port-external-lb"
    ),
}
RESERVED_FLAGS = {name: why for why, names in _RESERVED_FOR.items() for name in names.split()}
_TENSOR, _DATA = "tensor-parallel-size", "data-parallel-size"
_PARALLEL_SIZES = (_TENSOR, _DATA, "pipeline-parallel-size", "prefill-context-parallel-size")
_MAX_RANKS = 64


def check_arguments(arguments: Sequence[str]) -> None:
    """Raises `ConfigError` for extra arguments that would get round the adapter."""
    _parallel_sizes(arguments)


def server_arguments(
    spec: "ServedModelSpec",
    names: Sequence[str],
    *,
    caching: bool,
    port: int,
    events_port: int,
    drain_seconds: float,
) -> list[str]:
    """What follows `vllm serve`. Rank r sends its events to `events_port + r`."""
    for name in (spec.model, *names):
        if name.startswith("-"):
            raise ConfigError(f"vLLM would read the name {name!r} as a flag: drop the dash")
    # Given a plain address, vLLM connects to it. So it has no port that publishes prompts.
    events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": _events(events_port)}
    return [
        spec.model,
        *spec.engine.as_flags(),
        *_tensor_flag(spec),
        "--disable-access-log-for-endpoints=/health,/metrics",  # the adapter asks every second
        *_extra(spec),
        *_revision(spec),
        "--served-model-name",
        *names,
        "--host=127.0.0.1",
        f"--port={port}",
        f"--shutdown-timeout={math.ceil(drain_seconds)}",
        "--enable-prompt-tokens-details",
        f"--kv-events-config={json.dumps(events)}",
        "--enable-prefix-caching" if caching else "--no-enable-prefix-caching",
    ]


def adapter_arguments(
    spec: "ServedModelSpec",
    *,
    vllm_port: int,
    events_port: int,
    port: int,
    drain_seconds: float,
    host: str = "127.0.0.1",
) -> list[str]:
    """What follows `breakeven`. They are the same in both modes: the adapter asks vLLM."""
    ranks = data_parallel_ranks(spec)
    return [
        "adapter",
        f"--vllm-url=http://127.0.0.1:{vllm_port}",
        f"--events={_events(events_port)}",
        *([f"--ranks={ranks}"] if ranks > 1 else []),
        f"--model={spec.model}",
        *_revision(spec),
        f"--host={host}",
        f"--port={port}",
        f"--drain-seconds={drain_seconds:g}",
    ]


def data_parallel_ranks(spec: "ServedModelSpec") -> int:
    """Each has a cache of its own."""
    return _parallel_sizes(_extra(spec)).get(_DATA, 1)


def _extra(spec: "ServedModelSpec") -> list[str]:
    return spec.vllm.args if spec.vllm else []


def _events(port: int) -> str:
    return f"tcp://127.0.0.1:{port}"


def _revision(spec: "ServedModelSpec") -> list[str]:
    return [f"--revision={spec.revision}"] if spec.revision else []


def _tensor_flag(spec: "ServedModelSpec") -> list[str]:
    """The GPUs that the arguments leave unused split each layer between them."""
    sizes = _parallel_sizes(_extra(spec))
    used = math.prod(sizes.values())
    if spec.gpus in (0, used):
        return []
    if _TENSOR in sizes or spec.gpus % used:
        raise ConfigError(
            f"vllm.args runs vLLM on {used} GPUs, but spec.gpus is {spec.gpus}: make them agree"
        )
    return [f"--{_TENSOR}={spec.gpus // used}"]


def _parallel_sizes(arguments: Sequence[str]) -> dict[str, int]:
    sizes = {}
    for name, value in _options(arguments):
        for size in (size for size in _PARALLEL_SIZES if size.startswith(name)):
            if not re.fullmatch("[0-9]{1,4}", value) or not 0 < int(value) <= _MAX_RANKS:
                raise ConfigError(
                    f"vllm.args: --{size} must be from 1 to {_MAX_RANKS}, not {value!r}"
                )
            sizes[size] = int(value)
    return sizes


def _options(arguments: Sequence[str]) -> list[tuple[str, str]]:
    """Each flag's long name and first value. vLLM takes `_` for `-`, `.key` and abbreviations."""
    if arguments and not arguments[0].startswith("-"):
        raise ConfigError(
            f"vllm.args must start with a flag, not {arguments[0]!r}: "
            "leave out `vllm serve` and the model"
        )
    options = []
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if not argument.startswith("-"):
            continue
        flag, equals, value = argument.partition("=")
        if re.search(r"\s", flag):
            raise ConfigError(f"vllm.args: write {argument!r} as two items, or join them with `=`")
        name = _long_name(flag.partition(".")[0].removesuffix("+"))
        if name is None:
            continue
        begun = (why for reserved, why in RESERVED_FLAGS.items() if reserved.startswith(name))
        if why := RESERVED_FLAGS.get(name) or next(begun, None):
            raise ConfigError(f"vllm.args may not hold {flag}: {why}")
        options.append((name, value if equals else following))
    return options


def _long_name(flag: str) -> str | None:
    if flag.startswith("--"):
        return flag[2:].replace("_", "-")
    # A one-letter flag may be joined to its value, and a longer one may be cut short.
    begun = (name for short, name in _SHORT_FLAGS.items() if short.startswith(flag))
    return _SHORT_FLAGS.get(flag) or _SHORT_FLAGS.get(flag[:2]) or next(begun, None)
