"""`breakeven analyze` on public data: its time and memory, and the faults that it names.

    python -m benchmarks.analyze conversation_trace.jsonl gpt-4o-airline.json

The first file is from github.com/kvcache-ai/Mooncake, the second from
github.com/sierra-research/tau-bench.
"""

import json
import os
import subprocess
import sys
import tempfile
import uuid
from datetime import datetime, timedelta
from pathlib import Path
from random import Random

random = Random(0)
START = datetime(2027, 1, 2)


def analyze(lines):
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
        file.flush()
        command = [sys.executable, "-m", "breakeven_cli", "analyze", file.name, "--json"]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        return json.load(process.stdout), os.wait4(process.pid, 0)[2]


def repeated(path, times):
    """Copies that follow each other by the hour, and share only the block that all prompts do."""
    for copy in range(times):
        with path.open() as lines:
            for line in map(json.loads, lines):
                ids = [block and block + (copy << 32) for block in line["hash_ids"]]
                yield {**line, "timestamp": line["timestamp"] + copy * 3_600_000, "hash_ids": ids}


def scaling(path):
    for times in (1, 10):
        result, usage = analyze(repeated(path, times))
        print(
            f"{result['requests']:,} requests: ideal hit rate {result['idealHitRate']:.1%}, "
            f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss >> 10} MiB"
        )


def turns(conversations):
    """Each request's time, conversation and messages. A conversation starts every 9 s."""
    for number, messages in enumerate(conversations):
        seconds = 9.0 * number
        for end, message in enumerate(messages):
            if message["role"] == "assistant":
                yield (seconds := seconds + random.uniform(3, 15)), number, messages[:end]


def faults(path):
    conversations = [each["traj"] for each in json.loads(path.read_text())]
    system = conversations[0][0]["content"]
    calls = (c for each in conversations for m in each for c in m.get("tool_calls") or ())
    names = sorted({call["function"]["name"] for call in calls})
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    examples = [{"role": "user", "content": f"Example: please {name}."} for name in names]
    head, *sections = system.split("\n\n")

    def shuffled(items):
        return random.sample(items, len(items))

    plants = {
        "none": lambda seconds, number: {},
        "the time": lambda s, n: {"system": f"It is {START + timedelta(seconds=s):%c}.\n{system}"},
        "a request id": lambda s, n: {"system": f"Request {uuid.uuid4()}\n{system}"},
        "a session id": lambda s, n: {"system": f"Session s{n}\n{system}"},
        "shuffled tools": lambda s, n: {"tools": shuffled(tools)},
        "shuffled examples": lambda s, n: {"examples": shuffled(examples)},
        "shuffled sections": lambda s, n: {"system": "\n\n".join([head, *shuffled(sections)])},
        "LF or CRLF": lambda s, n: {"system": system.replace("\n", random.choice(["\n", "\r\n"]))},
    }
    requests, sound = sorted(turns(conversations)), None

    def planted(plant):
        for seconds, number, messages in requests:
            parts = {"system": system, "tools": None, "examples": []} | plant(seconds, number)
            first = {"role": "system", "content": parts["system"]}
            messages = [first, *parts["examples"], *messages[1:]]
            yield {"timestamp": seconds, "messages": messages, "tools": parts["tools"]}

    for name, plant in plants.items():
        result, _ = analyze(planted(plant))
        sound = sound or result["idealHitRate"]
        named = [
            f"{f['kind']} at {f['place']}, {f['lost']:.1%}" for f in result["misses"]["faults"]
        ]
        print(f"{name}: really lost {sound - result['idealHitRate']:.1%}; named {named}")


if __name__ == "__main__":
    scaling(Path(sys.argv[1]))
    faults(Path(sys.argv[2]))
