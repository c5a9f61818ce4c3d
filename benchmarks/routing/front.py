"""What the peers ask of an engine and ours does not serve: smg's load report, and `/tokenize`."""

import contextlib

import aiohttp
import msgspec
from aiohttp import web

from breakeven_core import protocol, serving


def loads_response(state):
    """smg reads this, in SGLang's shape."""
    load, layout = state.load, state.layout
    report = {
        "dp_rank": 0,
        "num_running_reqs": load.running,
        "num_waiting_reqs": load.waiting,
        "num_total_reqs": load.running + load.waiting,
        "num_used_tokens": load.used_blocks * layout.block_size,
        "max_total_num_tokens": layout.capacity_blocks * layout.block_size,
        "token_usage": load.used_blocks / layout.capacity_blocks,
        "max_running_requests": 256,
    }
    return serving.json_response({"dp_rank_count": 1, "loads": [report]})


def tokens_response(tokens):
    """vllm-router asks for this, in vLLM's shape."""
    return serving.json_response({"count": len(tokens), "tokens": tokens.tolist()})


@contextlib.asynccontextmanager
async def front(engine_url, prompter):
    """Gives a URL that answers those two, and passes the rest on to a real engine."""

    async def loads(_):
        async with session.get(protocol.STATE_PATH) as reply:
            state = msgspec.json.decode(await reply.read(), type=protocol.EngineState)
        return loads_response(state)

    async def tokenize(request):
        return tokens_response(prompter.chat(serving.parse_body(await request.read())).tokens)

    async def forward(request):
        path = "/readyz" if request.path == "/health" else request.path
        async with session.request(request.method, path, data=await request.read()) as reply:
            headers = {"Content-Type": reply.content_type}
            stream = web.StreamResponse(status=reply.status, headers=headers)
            with contextlib.suppress(ConnectionError):
                await stream.prepare(request)
                async for data in reply.content.iter_any():
                    await stream.write(data)
        return stream

    app, listener = web.Application(), serving.listen("127.0.0.1", 0)
    app.router.add_get("/v1/loads", loads)
    app.router.add_post("/tokenize", tokenize)
    app.router.add_route("*", "/{path:.*}", forward)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with (
        aiohttp.ClientSession(engine_url) as session,
        serving.serving(app, listener, drain_seconds=0),
    ):
        yield url
