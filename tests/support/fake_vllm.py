"""A stand-in for `vllm serve`, with no weights: `python fake_vllm.py serve MODEL FLAGS`.

Its replies, metrics and KV events have the shapes of those in vllm_recording.json.gz. It takes the
time that these variables give, and imports nothing from the tests, so it also runs in a pod:

    FAKE_VLLM_PREFILL_SECONDS   per prompt token that misses; one prompt is computed at a time
    FAKE_VLLM_STEP_SECONDS      per generated token
    FAKE_VLLM_TAX               the share by which both are slower with caching on
    FAKE_VLLM_CRASH             `on` or `off`: it fails to start in that caching mode
"""

import argparse
import asyncio
import functools
import json
import os
import sys
import time
from collections import Counter, OrderedDict

import msgspec
import zmq
from aiohttp import web

from breakeven_core import serving
from breakeven_core.hub import model_folder
from breakeven_core.prompts import Prompter

TOKEN = ord("x")


def parse(arguments):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--served-model-name", nargs="+", default=["model"])
    parser.add_argument("--lora-modules", nargs="+", default=[])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--kv-events-config", type=json.loads, required=True)
    parser.add_argument("--enable-prefix-caching", action=argparse.BooleanOptionalAction)
    numbers = {"port": 0, "shutdown-timeout": 0, "block-size": 16, "max-model-len": 8192}
    numbers |= {"num-gpu-blocks-override": 1024, "data-parallel-size": 1}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    return parser.parse_known_args(arguments)[0]


class Rank:
    def __init__(self, options, number):
        self.options, self.number = options, number
        self.blocks = OrderedDict()
        self.counts = Counter()
        self.device = asyncio.Lock()
        self.sequence = 0
        address, _, port = options.kv_events_config["endpoint"].rpartition(":")
        self.socket = zmq.Context.instance().socket(zmq.XPUB)
        self.socket.setsockopt(zmq.XPUB_VERBOSE, 1)  # it hears of every subscriber
        self.socket.connect(f"{address}:{int(port) + number}")

    def store(self, tokens, body, lora):
        """Returns how many tokens hit."""
        if self.options.enable_prefix_caching is False:
            return 0
        size, names = self.options.block_size, [None]
        extras = [[lora] if lora else [] for _ in range(len(tokens) // size)]
        for number, extra in enumerate(extras):
            extra += [body["cache_salt"]] if not number and body.get("cache_salt") else []
            block = tuple(tokens[number * size : (number + 1) * size])
            names.append(hash((names[-1], block, *extra)) % (1 << 64))
        hit = sum(name in self.blocks for name in names)
        full = body.get("vllm_xargs", {}).get("kv_cache_report_mode") == "full"
        events, first = [], 0 if full else hit
        if names[first + 1 :]:
            stored = {"block_hashes": names[first + 1 :], "parent_block_hash": names[first]}
            stored |= {"token_ids": tokens[first * size : len(extras) * size], "block_size": size}
            stored |= {"lora_id": None, "medium": "GPU", "lora_name": lora}
            events.append({"type": "BlockStored", **stored, "extra_keys": extras[first:]})
        for name in reversed(names[1:]):
            self.blocks[name] = self.blocks.pop(name, None)
        while len(self.blocks) >= self.options.num_gpu_blocks_override:
            gone = [self.blocks.popitem(last=False)[0]]
            events.append({"type": "BlockRemoved", "block_hashes": gone, "medium": "GPU"})
        if events:
            self.send(msgspec.msgpack.encode([time.time(), events, self.number]))
        return min(hit, (len(tokens) - 1) // size) * size

    def send(self, payload):
        self.socket.send_multipart([b"", self.sequence.to_bytes(8, "big"), payload])
        self.sequence += 1

    def metrics(self):
        options = self.options
        settings = {
            "block_size": options.block_size,
            "enable_prefix_caching": options.enable_prefix_caching is not False,
            "num_gpu_blocks": options.num_gpu_blocks_override * options.data_parallel_size,
            "mamba_block_size": None,
            "engine": self.number,
        }
        labels = ",".join(f'{name}="{value}"' for name, value in settings.items())
        lines = [f'vllm:{name}{{engine="{self.number}"}} {n}\n' for name, n in self.counts.items()]
        return f"vllm:cache_config_info{{{labels}}} 1.0\n" + "".join(lines)


class FakeVllm:
    def __init__(self, options):
        self.options = options
        self.ranks = [Rank(options, number) for number in range(options.data_parallel_size)]
        self.loras = [module.partition("=")[0] for module in options.lora_modules]
        self.healthy, self.version = True, "0.36.0"
        self.last_request = None
        """Its path, its body and its rank."""
        tax = setting("TAX") if options.enable_prefix_caching is not False else 0
        self.prefill_seconds = setting("PREFILL_SECONDS") * (1 + tax)
        self.step_seconds = setting("STEP_SECONDS") * (1 + tax)

    @functools.cached_property
    def prompter(self):
        return Prompter(model_folder(self.options.model))

    def app(self):
        app = web.Application(client_max_size=1 << 26, middlewares=[self.check_name])
        app.router.add_get("/{path:health|version|metrics|v1/models}", self.describe)
        app.router.add_post("/{path:v1/(chat/)?completions}", self.complete)
        app.router.add_post("/{path:.*}", self.acknowledge)
        return app

    def close(self):
        for rank in self.ranks:
            rank.socket.close(linger=0)

    @web.middleware
    async def check_name(self, request, handler):
        name = (await request.json()).get("model") if request.can_read_body else None
        if name and name not in (*self.options.served_model_name, *self.loras):
            return web.json_response({"error": {"message": f"no model {name}"}}, status=404)
        return await handler(request)

    async def describe(self, request):
        if not self.healthy:
            return web.Response(status=503)
        if request.path == "/metrics":
            return web.Response(text="".join(rank.metrics() for rank in self.ranks))
        names, length = self.options.served_model_name, self.options.max_model_len
        models = [{"id": name, "parent": None, "max_model_len": length} for name in names]
        models += [{"id": name, "parent": names[0], "max_model_len": None} for name in self.loras]
        return web.json_response({"version": self.version, "data": models})

    async def acknowledge(self, request):
        self.last_request = request.path, await request.json(), None
        return web.json_response({"object": request.path})

    async def complete(self, request):
        body, chat = await request.json(), "chat" in request.path
        rank = self.ranks[int(request.headers.get("X-data-parallel-rank", 0))]
        self.last_request = request.path, body, rank.number
        prompt, count = self.tokens(body, chat), body.get("max_tokens") or 16
        lora = body.get("model") if body.get("model") in self.loras else None
        async with rank.device:
            cached = rank.store(prompt, body, lora)
            await asyncio.sleep((len(prompt) - cached) * self.prefill_seconds)
        rank.counts.update(prompt_tokens_total=len(prompt), prefix_cache_hits_total=cached)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        ids, stream = body.get("return_token_ids"), None
        if body.get("stream"):
            stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await stream.prepare(request)

        def message(tokens, first, last):
            text = {"role": "assistant", "content": "x" * tokens}
            choice = {"delta" if stream else "message": text} if chat else {"text": "x" * tokens}
            choice |= {"index": 0, "finish_reason": "length" if last else None}
            choice["token_ids"] = [TOKEN] * tokens if ids else None
            return {"choices": [choice], "prompt_token_ids": prompt if ids and first else None}

        for number in range(count):
            await asyncio.sleep(self.step_seconds)
            rank.counts.update(generation_tokens_total=1, iteration_tokens_total_count=1)
            if stream:
                event = message(1, number == 0, number == count - 1)
                await stream.write(serving.server_sent_event(event))
        rank.store(prompt + [TOKEN] * (count - 1), {**body, "vllm_xargs": {}}, lora)
        if not stream:
            return serving.json_response({**message(count, True, True), "usage": usage})
        if body.get("stream_options", {}).get("include_usage"):
            await stream.write(serving.server_sent_event({"choices": [], "usage": usage}))
        await stream.write_eof(b"data: [DONE]\n\n")
        return stream

    def tokens(self, body, chat):
        if not chat and isinstance(body["prompt"], list):
            return body["prompt"]
        try:
            return list((self.prompter.chat if chat else self.prompter.completion)(body).tokens)
        except serving.RequestError:  # an image
            return [TOKEN]


def setting(name):
    return float(os.environ.get(f"FAKE_VLLM_{name}", 0))


async def main(options):
    if os.environ.get("FAKE_VLLM_CRASH") == ("on" if options.enable_prefix_caching else "off"):
        sys.exit("ValueError: no memory is left for the KV cache")
    stop, listener = serving.stop_requested(), serving.listen(options.host, options.port)
    server = FakeVllm(options)
    async with serving.serving(server.app(), listener, drain_seconds=options.shutdown_timeout):
        await stop.wait()
    server.close()


if __name__ == "__main__":
    sys.modules["torch"] = None  # or transformers would take seconds to import it
    asyncio.run(main(parse(sys.argv[1:])))
