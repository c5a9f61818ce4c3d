"""`breakeven up`."""

import logging
import os
from pathlib import Path
from typing import Annotated

from typer import Option

log = logging.getLogger(__name__)


def run(
    file: Annotated[Path, Option("--file", "-f", help="A manifest of ServedModels.")],
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    host: Annotated[str, Option(help="Beyond loopback, it needs an API key.")] = "127.0.0.1",
    api_keys_dir: Annotated[
        Path | None, Option(help="A folder with one file of API keys for each tenant.")
    ] = None,
) -> None:
    """Serve a file's ServedModels on one port, with local processes in place of pods."""
    import asyncio

    from breakeven_cli.local.host import Host
    from breakeven_core import serving
    from breakeven_core.manifest import read_models
    from breakeven_core.protocol import API_KEY_VARIABLE
    from breakeven_router.keys import ApiKeys

    models = read_models(file)
    keys = ApiKeys(os.environ.get(API_KEY_VARIABLE), api_keys_dir)
    serving.require_secret_beyond_loopback(host, keys.required, API_KEY_VARIABLE)
    with serving.listen(host, port) as listener:
        local = Host(models, listener, keys)
        names = ", ".join(model.metadata.name for model in models)
        log.info("starting %s; a model from the Hub is downloaded at its first start", names)

        async def keep_serving() -> None:
            log.info("serving %s at %s/v1", names, local.url)
            await asyncio.Event().wait()

        local.serve(keep_serving)
