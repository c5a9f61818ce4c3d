"""Output tokens a second with penalties, a bias or a schema, against plain requests.

python -m benchmarks.steering URL
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

TOKENS, ROUNDS = 32, 3
PERSON = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
PEOPLE = {"type": "array", "items": {**PERSON, "type": "object"}, "minItems": 50}
ENDLESS = {"ignore_eos": True}
KINDS = {
    "plain": ENDLESS,
    "penalties": ENDLESS | {"repetition_penalty": 1.05, "presence_penalty": 0.5},
    "logit_bias": ENDLESS | {"logit_bias": dict.fromkeys(range(1000, 1300), -100)},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": PEOPLE}}},
}


def rate(http, fields, streams):
    def ask(number):
        messages = [{"role": "user", "content": f"List {number + 50} people as JSON."}]
        body = {"messages": messages, "max_tokens": TOKENS, "temperature": 0, **fields}
        reply = http.post("/v1/chat/completions", json=body).raise_for_status()
        return reply.json()["usage"]["completion_tokens"]

    started = time.perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        return sum(pool.map(ask, range(streams))) / (time.perf_counter() - started)


def main(url):
    http = httpx.Client(base_url=url, timeout=600, trust_env=False)
    for streams in (1, 16):
        rounds = [[rate(http, each, streams) for each in KINDS.values()] for _ in range(ROUNDS + 1)]
        medians = map(statistics.median, zip(*rounds[1:], strict=True))
        print(f"{streams} streams:", dict(zip(KINDS, map(round, medians), strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
