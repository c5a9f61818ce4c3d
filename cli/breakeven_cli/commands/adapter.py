"""`breakeven adapter`."""

import os
import re
from typing import Annotated

from typer import Option

from breakeven_core.errors import ConfigError


def run(
    vllm_url: Annotated[str, Option(help="vLLM's address, such as http://127.0.0.1:8001.")],
    events: Annotated[
        str, Option(help="The endpoint in vLLM's --kv-events-config, as tcp://127.0.0.1:PORT.")
    ],
    model: Annotated[str, Option(help="The Hub id or folder that vLLM serves.")],
    revision: Annotated[str | None, Option(help="The Hub branch, tag or commit.")] = None,
    ranks: Annotated[int, Option(min=1, max=64, help="vLLM's --data-parallel-size.")] = 1,
    host: Annotated[str, Option(help="Beyond loopback, it needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    drain_seconds: Annotated[
        float, Option(min=0, help="How long open requests may take after SIGTERM.")
    ] = 60,
) -> None:
    """Make the vLLM on this machine an engine for routers and the control loop."""
    import uvloop

    from breakeven_core import serving
    from breakeven_core.protocol import ENGINE_TOKEN_VARIABLE
    from breakeven_core.urls import api_root
    from breakeven_router.adapter.app import serve
    from breakeven_router.adapter.watch import Target

    if not re.fullmatch(r"https?://[^\s/]+(/\S*)?", vllm_url):
        raise ConfigError(f"--vllm-url {vllm_url} must be like http://127.0.0.1:8001")
    if not re.fullmatch(r"tcp://127\.[0-9.]+:[0-9]{1,5}", events):
        raise ConfigError(
            f"--events {events} must be like tcp://127.0.0.1:5557: "
            "events carry prompts in clear, so they stay on loopback"
        )
    token = os.environ.get(ENGINE_TOKEN_VARIABLE) or None
    serving.require_secret_beyond_loopback(host, token is not None, ENGINE_TOKEN_VARIABLE)
    target = Target(api_root(vllm_url), events, ranks, model, revision)
    with serving.listen(host, port) as listener:
        uvloop.run(serve(target, listener, token, drain_seconds))
