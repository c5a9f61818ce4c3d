"""What the heaviest requests cost a server, and the health checks that wait beside them.

    python -m benchmarks.limits URL PID

PID is the server's process, whose peak memory is read. Requests are sent one at a time.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

HELLO = {"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 1}


def schema(rules):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": rules}}}


def user(text):
    return {"messages": [{"role": "user", "content": text}]}


def requests():
    yield "an ordinary request", {}
    yield "a body of 33 MiB", user("a" * (33 << 20))
    yield "one word of 30 MB", user("a" * 30_000_000)
    yield "250 KB of spaces", user(" " * 250_000 + "a " * 9000)
    yield "10 million empty lists", {"metadata": [[]] * 10_000_000}
    yield "299,000 empty lists, under the limit", {"metadata": [[]] * 299_000}
    yield "299,000 keys, under the limit", {"logit_bias": dict.fromkeys(range(299_000), 1)}
    yield "a million stop strings", {"stop": ["ab"] * 1_000_000}
    yield "20,000 messages", {"messages": HELLO["messages"] * 20_000}
    junk = {"role": "user", "content": "a", "extra": [0] * 1_190_000}
    yield "a message with 1.19 million stray values", {"messages": [junk]}
    chain = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(9000)}
    yield (
        "a schema of 9,000 references",
        schema({"$ref": "#/$defs/d0", "$defs": chain | {"d9000": {}}}),
    )
    either = [{"anyOf": [{"required": [f"{side}{n}"]} for side in "ab"]} for n in range(40)]
    yield "a schema of 2^40 cases", schema({"type": "object", "allOf": either})
    pattern = {"type": "string", "pattern": "^([a-z ]{1,200}e[a-z ]{40}){1,500}$"}
    yield "a pattern with 2^40 states", schema(pattern) | {"max_tokens": 40}


def peak_mib(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def main(url, pid):
    http = httpx.Client(base_url=url, timeout=600, trust_env=False)
    print("request | status | ms | longest health check, ms | peak MiB over idle | answer")
    for name, fields in requests():
        body = json.dumps(HELLO | fields, separators=(",", ":")).encode()
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
        idle, longest = psutil.Process(int(pid)).memory_info().rss / 2**20, 0
        with ThreadPoolExecutor(1) as pool:
            sent = pool.submit(http.post, "/v1/chat/completions", content=body)
            while not sent.done():
                longest = max(longest, http.get("/healthz").elapsed.total_seconds())
                time.sleep(0.005)
        reply = sent.result()
        figures = reply.elapsed.total_seconds() * 1000, longest * 1000, peak_mib(pid) - idle
        cause = reply.json().get("error", {}).get("message", "")[:90]
        print(name, reply.status_code, *map(round, figures), cause, sep=" | ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
