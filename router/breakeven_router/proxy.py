"""The path of a request: tokenize, pick an engine, relay the reply, and try again if need be."""

import asyncio
import logging
import time

import aiohttp
from aiohttp import web

from breakeven_core.errors import RequestError
from breakeven_core.fleet import Booking
from breakeven_core.hashing import as_tokens
from breakeven_core.prompts import Body, Prompt
from breakeven_core.protocol import (
    ENGINE_HEADER,
    HANDOFF_HEADER,
    PASSED_PATHS,
    Receipt,
    ServedRequest,
)
from breakeven_router.keys import Tenant, lora_salt
from breakeven_router.link import EngineLink
from breakeven_router.relay import EngineFailure, Relay
from breakeven_router.request_log import REQUEST_ID_HEADER, LogLine, request_id
from breakeven_router.route import Route
from breakeven_router.tokenizing import HashedPrompt, hash_request
from breakeven_router.vllm_prompts import as_completion

log = logging.getLogger(__name__)

# A request that crashes engines must not be handed to every one of them.
_MAX_FAILURES = 3
_CLIENT_CLOSED = 499


class Exchange:
    """One client request, from its parsed body to the end of its reply."""

    def __init__(self, request: web.Request, route: Route, session: aiohttp.ClientSession) -> None:
        self._request = request
        self._route = route
        self._session = session
        self._arrived = time.monotonic()
        self._status: int | None = None
        self._id = request_id(request)
        self._line = LogLine(self._id, route.names[0])
        self._failed: set[EngineLink] = set()
        self._lora: str | None = None
        self._rendered_for_vllm = False

    async def serve(self, data: bytes, body: Body, tenant: Tenant) -> web.StreamResponse:
        metrics, backlog, status = self._route.metrics, self._route.backlog, 500
        metrics.open_requests += 1
        try:
            backlog.admit(len(data))
            with backlog.holding(len(data)):
                prompt = await self._hash(body, tenant, len(data))
            response = await self._forward(data, prompt)
            status = response.status
            return response
        except RequestError as error:
            status = error.status
            error.headers[REQUEST_ID_HEADER] = self._id
            raise
        except (asyncio.CancelledError, ConnectionError):
            status = _CLIENT_CLOSED
            raise
        finally:
            metrics.open_requests -= 1
            metrics.count_request(status := self._status or status)
            self._line.write(status, time.monotonic() - self._arrived)

    async def _hash(self, body: Body, tenant: Tenant, body_bytes: int) -> HashedPrompt:
        route, path, salt = self._route, self._request.path, tenant.salt(body.get("cache_salt"))
        if (model := body.get("model")) and model not in route.names:
            self._lora, salt = model, lora_salt(model, salt)
        links = await self._able_links(self._arrived + route.wait_seconds)
        engines = [link.replica.state for link in links]
        rendered: Body | None = body
        if all(engine.is_vllm for engine in engines):
            self._rendered_for_vllm = True
            rendered = as_completion(path, body, knows_tools=route.prompter.knows_tools)
        prompt = HashedPrompt({}, Prompt(as_tokens()), salt)
        if rendered is not None:
            chat = path != "/v1/completions"
            prompt = await hash_request(
                route.prompter,
                rendered,
                chat=chat,
                salt=salt,
                body_bytes=body_bytes,
                engines=engines,
            )
        if not prompt.tokens:
            route.metrics.unhashed.inc()
        return prompt

    async def _able_links(self, deadline: float) -> list[EngineLink]:
        """During a rollout, only some engines may serve this path or this LoRA."""
        route, path = self._route, self._request.path
        links = await route.ready_links(deadline, self._failed)
        if self._lora:
            links = [link for link in links if self._lora in link.replica.state.lora_names]
            if not links:
                raise RequestError(f"no ready engine has loaded {self._lora!r}", status=503)
        if path in PASSED_PATHS:
            links = [link for link in links if link.replica.state.is_vllm]
            if not links:
                raise RequestError(
                    f"{path} needs runtime: VLLM. Model {route.names[0]!r} runs on Breakeven's "
                    "engine, which serves /v1/chat/completions and /v1/completions",
                    status=404,
                    code="unsupported_path",
                )
        return links

    async def _forward(self, data: bytes, prompt: HashedPrompt) -> web.StreamResponse:
        route, failed = self._route, self._failed
        # None of the client's headers goes on: not its key, and not a handoff of its own.
        headers = {HANDOFF_HEADER: str(len(data)), REQUEST_ID_HEADER: self._id}
        deadline = time.monotonic() + route.wait_seconds
        while True:
            with route.backlog.holding(len(data)):
                links = await self._able_links(deadline)
            if self._rendered_for_vllm and not all(each.replica.state.is_vllm for each in links):
                prompt = HashedPrompt({}, Prompt(as_tokens()), prompt.salt)  # ours would run them
            link, booking = route.book(prompt.job(), links)
            self._line.engine, self._line.predicted_tokens = link.url, booking.predicted_tokens
            relay = self._relay(link, booking, prompt)
            try:
                return await relay.run(self._session, [data, prompt.handoff()], headers)
            except EngineFailure as caught:
                failure = EngineFailure(caught.reason, str(caught))  # without its traceback
            finally:
                route.fleet.cancel(booking)

            link.suspend(str(failure))
            if failure.reason == "stalled":
                link.shun(route.stall_seconds)
            if failure.reason != "refused":
                log.warning("request %r: engine %s %s", self._id, link.url, failure)
                failed.add(link)
                deadline = time.monotonic() + route.wait_seconds
            if relay.stream:
                self._status = failure.for_client().status
                return await relay.end_with(failure.for_client())
            if len(failed) == _MAX_FAILURES or (failed and failed >= set(route.links.values())):
                raise failure.for_client()
            if time.monotonic() > deadline:
                raise route.unavailable()
            route.metrics.count_retry(failure.reason)

    def _relay(self, link: EngineLink, booking: Booking, prompt: HashedPrompt) -> Relay:
        sent = time.monotonic()

        def settle(receipt: Receipt, first_byte_at: float | None) -> None:
            if receipt.first_token_seconds is None:
                first_token_at = first_byte_at or time.monotonic()
            else:
                first_token_at = sent + receipt.first_token_seconds
            self._settle(link, booking, prompt, receipt, first_token_at)

        headers = {ENGINE_HEADER: link.url, REQUEST_ID_HEADER: self._id}
        return Relay(self._request, link, headers, self._route.stall_seconds, settle)

    def _settle(
        self,
        link: EngineLink,
        booking: Booking,
        prompt: HashedPrompt,
        receipt: Receipt,
        first_token_at: float,
    ) -> None:
        route, self._status = self._route, 200
        link.trust()
        for other in self._failed:  # only now is it clear that the request was not at fault
            other.shun()
        if not (prompt.tokens and receipt.prompt_tokens):  # it must not count as a miss
            return
        choices = prompt.choices
        if receipt.prompt:
            prompt = HashedPrompt(prompt.body, Prompt(as_tokens(receipt.prompt)), prompt.salt)
        output = as_tokens(receipt.output)
        output_tokens = receipt.output_tokens or len(output)
        keys = prompt.keys_with_reply(booking.layout, output)
        route.fleet.finish(booking, keys, output_tokens)
        if receipt.cached_tokens < booking.confirmed_tokens:
            link.doubt()
        seconds = time.monotonic() - self._arrived
        served = ServedRequest(
            prompt_tokens=len(prompt.tokens),  # of the keys, should vLLM have made others
            output_tokens=output_tokens,
            cached_tokens=receipt.cached_tokens,
            keys=keys.tobytes(),
            resume_points=prompt.resume_points,
            engine=link.url,
            started_ago=seconds,
            first_token_seconds=first_token_at - self._arrived,
            seconds=seconds,
            caching=link.replica.state.caching,
            choices=choices,
        )
        self._line.served = served
        route.study.add(served, prompt.body, prompt.salt, link.replica.state, len(route.links))
        route.traffic.add(served)
        route.metrics.count_served(served, booking.predicted_tokens)
