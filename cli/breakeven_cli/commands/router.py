"""`breakeven router`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from breakeven_core.errors import ConfigError
from breakeven_router.defaults import MAX_QUEUED_PER_ENGINE


def run(
    model: Annotated[str, Option(help="The Hub id or folder whose tokenizer the engines use.")],
    revision: Annotated[str | None, Option(help="The Hub branch, tag or commit.")] = None,
    served_model_name: Annotated[
        list[str] | None, Option(help="What clients put in `model`. By default, --model.")
    ] = None,
    engine: Annotated[list[str] | None, Option(help="An engine's URL. Repeat it.")] = None,
    engine_dns: Annotated[
        str | None, Option(metavar="HOST:PORT", help="A name whose addresses are all engines.")
    ] = None,
    api_keys_dir: Annotated[
        Path | None, Option(help="A folder with one file of API keys for each tenant.")
    ] = None,
    record_trace: Annotated[
        Path | None,
        Option(
            envvar="BREAKEVEN_RECORD_TRACE",
            help="Append salted hashes, lengths and times to this file, for `breakeven analyze`.",
        ),
    ] = None,
    host: Annotated[str, Option(help="Beyond loopback, it needs an API key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    stall_seconds: Annotated[
        float, Option(min=0.1, help="How long a request may go without progress.")
    ] = 60,
    max_queued: Annotated[
        int,
        Option(
            min=1,
            envvar="BREAKEVEN_MAX_QUEUED",
            help="How many requests may wait, for each ready engine. More are answered with 429.",
        ),
    ] = MAX_QUEUED_PER_ENGINE,
    log_requests: Annotated[
        bool, Option(envvar="BREAKEVEN_LOG_REQUESTS", help="Log one line for each request.")
    ] = True,
    drain_seconds: Annotated[
        float, Option(min=0, help="How long open requests may take after SIGTERM.")
    ] = 60,
) -> None:
    """Run one router in front of engines, which may come and go."""
    import uvloop

    from breakeven_cli.work.router import serve
    from breakeven_core import serving
    from breakeven_core.hub import model_folder
    from breakeven_core.prompts import Prompter
    from breakeven_core.protocol import API_KEY_VARIABLE, ENGINE_TOKEN_VARIABLE
    from breakeven_router import discovery, request_log
    from breakeven_router.app import create_app
    from breakeven_router.keys import ApiKeys
    from breakeven_router.recording import TraceRecorder
    from breakeven_router.route import Route

    fixed = [discovery.engine_url(url) for url in engine or []]
    dns = discovery.host_and_port(engine_dns) if engine_dns else None
    if not fixed and not dns:
        raise ConfigError("the router needs engines: give --engine URL or --engine-dns HOST:PORT")
    request_log.log.disabled = not log_requests
    keys = ApiKeys(os.environ.get(API_KEY_VARIABLE), api_keys_dir)
    serving.require_secret_beyond_loopback(host, keys.required, API_KEY_VARIABLE)
    with serving.listen(host, port) as listener:
        prompter = Prompter(model_folder(model, revision))
        token = os.environ.get(ENGINE_TOKEN_VARIABLE)
        recorder = TraceRecorder(record_trace, token) if record_trace else None
        names = served_model_name or [model]
        route = Route(
            names, prompter, stall_seconds=stall_seconds, max_queued=max_queued, recorder=recorder
        )
        route.set_engines(fixed)
        app = create_app([route], keys, token)
        uvloop.run(serve(app, listener, route, dns, drain_seconds))
