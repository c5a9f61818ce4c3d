"""Request ids, and the one line that is logged for each request. It holds no prompt text."""

import logging
import os
from dataclasses import dataclass

from aiohttp import web

from breakeven_core.protocol import ServedRequest

log = logging.getLogger(__name__)

REQUEST_ID_HEADER = "x-request-id"
_MAX_ID_CHARS = 200


def request_id(request: web.Request) -> str:
    """The client's own if it is fit for a header and a log, and else a new one."""
    given = request.headers.get(REQUEST_ID_HEADER, "")
    usable = 0 < len(given) <= _MAX_ID_CHARS and given.isascii() and given.isprintable()
    return given if usable else os.urandom(16).hex()


async def name_reply(request: web.Request, response: web.StreamResponse) -> None:
    """For replies that come before a request has reached its model, such as a 401."""
    if REQUEST_ID_HEADER not in response.headers:
        response.headers[REQUEST_ID_HEADER] = request_id(request)


@dataclass(slots=True)
class LogLine:
    id: str
    model: str
    engine: str = "-"
    predicted_tokens: int = 0
    served: ServedRequest | None = None

    def write(self, status: int, seconds: float) -> None:
        if not log.isEnabledFor(logging.INFO):
            return
        line = (
            f"request id={self.id!r} model={self.model} status={status} seconds={seconds:.3f} "
            f"engine={self.engine} predicted_tokens={self.predicted_tokens}"
        )
        if served := self.served:
            line += (
                f" cached_tokens={served.cached_tokens} prompt_tokens={served.prompt_tokens}"
                f" output_tokens={served.output_tokens} ttft={served.first_token_seconds:.3f}"
            )
        log.info("%s", line)
