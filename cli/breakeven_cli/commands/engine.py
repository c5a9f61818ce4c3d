"""`breakeven engine`."""

import os
from typing import Annotated

from typer import Option

from breakeven_cli.extras import require_engine
from breakeven_cli.flags import settings_flags
from breakeven_core.settings import EngineSettings


@settings_flags(EngineSettings)
def run(
    settings: EngineSettings,
    model: Annotated[str, Option(help="A Hub id, or a folder with a config and safetensors.")],
    revision: Annotated[str | None, Option(help="The Hub branch, tag or commit.")] = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="What clients put in `model`. By default, --model.")
    ] = None,
    host: Annotated[str, Option(help="Beyond loopback, it needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    enable_prefix_caching: Annotated[
        bool, Option(help="Whether caching starts on. It can be switched while serving.")
    ] = True,
    pinned_prefixes: Annotated[
        str | None,
        Option(metavar="FILE", help="A JSON list of system prompts to compute first and keep."),
    ] = None,
    threads: Annotated[
        int | None, Option(min=1, help="CPU threads. By default, the container's CPU limit.")
    ] = None,
    drain_seconds: Annotated[
        float, Option(min=0, help="How long open requests may take after SIGTERM.")
    ] = 60,
) -> None:
    """Run one engine, on a GPU if there is one."""
    require_engine()
    import uvloop

    from breakeven_core import serving
    from breakeven_core.protocol import ENGINE_TOKEN_VARIABLE
    from breakeven_engine.messages import Launch
    from breakeven_engine.server.app import serve

    token = os.environ.get(ENGINE_TOKEN_VARIABLE) or None
    serving.require_secret_beyond_loopback(host, token is not None, ENGINE_TOKEN_VARIABLE)
    launch = Launch(
        model, revision, enable_prefix_caching, threads, settings.model_dump(), pinned_prefixes
    )
    with serving.listen(host, port) as listener:
        uvloop.run(serve(launch, listener, served_model_name or [model], token, drain_seconds))
