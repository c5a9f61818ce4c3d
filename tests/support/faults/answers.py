"""Sends one chat request, and judges its answer."""

import json
from dataclasses import dataclass, field

TOLERANCE = 2e-3


class ClearError(Exception):
    """An error in OpenAI's shape that blames neither the request nor a bug."""


@dataclass
class Choice:
    text: str = ""
    tokens: list = field(default_factory=list)
    """(bytes, logprob) of each."""
    finish_reason: str | None = None


@dataclass
class Answer:
    choices: list
    usage: dict | None = None
    complete: bool = False

    def add(self, reply):
        self.usage = reply.get("usage") or self.usage
        for each in reply["choices"]:
            choice = self.choices[each["index"]]
            choice.text += (each.get("delta") or each["message"])["content"]
            choice.tokens += [(t["bytes"], t["logprob"]) for t in each["logprobs"]["content"]]
            choice.finish_reason = each["finish_reason"]


async def ask(session, url, body):
    answer = Answer([Choice() for _ in range(body.get("n", 1))])
    async with session.post(f"{url}/v1/chat/completions", json=body) as reply:
        if reply.content_type == "application/json":
            answer.add(_unless_error(await reply.json()))
            answer.complete = True
        else:
            for event in (await reply.read()).split(b"\n\n")[:-1]:
                answer.complete = event == b"data: [DONE]"
                if not answer.complete:
                    answer.add(_unless_error(json.loads(event.removeprefix(b"data: "))))
    return answer


def difference(answer, cold, body):
    """None if the answer is right. At a tie, rounding may send the two down different paths."""
    if not answer.complete or answer.usage["prompt_tokens"] != cold.usage["prompt_tokens"]:
        return "it is incomplete, or of another prompt"
    for choice, expected in zip(answer.choices, cold.choices, strict=True):
        seen = []
        for (token, logprob), (other, other_logprob) in zip(
            choice.tokens, expected.tokens, strict=False
        ):
            penalty = body.get("presence_penalty", 0) * ((token in seen) - (other in seen))
            if abs(logprob - penalty - other_logprob) > TOLERANCE:
                return f"token {len(seen)} has logprob {logprob}, not {other_logprob}"
            if token != other:
                break
            seen.append(token)
        else:
            ends = [(len(c.tokens), c.text, c.finish_reason) for c in (choice, expected)]
            if ends[0] != ends[1]:
                return f"it ends as {ends[0]}, not {ends[1]}"
    return None


def _unless_error(reply):
    if error := reply.get("error"):
        assert error["type"] == "server_error" and "internal error" not in error["message"], error
        raise ClearError(error["message"])
    return reply
