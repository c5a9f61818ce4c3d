"""Writes requests.jsonl.gz, a made-up request log to try `breakeven analyze` on.

It is three hours of one service. Chats about a shelf of manuals give way to a batch of unrelated
documents, and then return. Some clients start the system prompt with the time of day.
"""

import gzip
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import Random

START = datetime(2027, 1, 4, 9, tzinfo=UTC)
HOUR = 3600
VOCABULARY = "order parcel refund invoice account address payment warranty the a of to for is late"
random = Random(0)


def sentence(words=12):
    return " ".join(random.choices(VOCABULARY.split(), k=words)).capitalize() + "."


PARAGRAPHS = [" ".join(sentence() for _ in range(16)) for _ in range(8)]


def document(paragraphs):
    """Stock paragraphs keep the file small. A new first line keeps documents from matching."""
    return "\n".join([sentence(), *random.choices(PARAGRAPHS, k=paragraphs)])


def request(seconds, messages, output_tokens):
    time = (START + timedelta(seconds=seconds)).isoformat(timespec="seconds")
    usage = {"completion_tokens": output_tokens}
    return {"timestamp": time, "model": "support", "messages": messages, "usage": usage}


def chat(seconds, rules, manual, stamped):
    history = [{"role": "user", "content": manual}]
    for _ in range(random.randint(1, 4)):
        history.append({"role": "user", "content": sentence()})
        stamp = f"The time is {START + timedelta(seconds=seconds):%H:%M:%S}.\n" if stamped else ""
        yield request(seconds, [{"role": "system", "content": stamp + rules}, *history], 30)
        history.append({"role": "assistant", "content": sentence(24)})
        seconds += random.uniform(10, 40)


def requests():
    rules, manuals = document(2), [document(random.randint(10, 20)) for _ in range(150)]
    seconds = 0.0
    while (seconds := seconds + random.uniform(5, 20)) < 3 * HOUR:
        if HOUR < seconds < 2 * HOUR:
            yield request(seconds, [{"role": "user", "content": document(16)}], 30)
        elif random.random() < 0.5:
            stamped = random.random() < 0.12
            yield from chat(seconds, rules, random.choice(manuals), stamped)


if __name__ == "__main__":
    lines = sorted(json.dumps(line) + "\n" for line in requests())
    data = gzip.compress("".join(lines).encode(), mtime=0)
    Path(__file__).with_name("requests.jsonl.gz").write_bytes(data)
