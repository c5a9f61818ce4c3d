"""Replays agents' conversations through the `openai` client, and counts the turns that hit.

    python -m benchmarks.tau_bench gpt-4o-airline.json http://127.0.0.1:8000/v1 [CONVERSATIONS]

The file is from github.com/sierra-research/tau-bench. Where the recorded agent called a tool, the
model must call that tool too. The conversation then goes on as recorded.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import openai

# A hit ends at a block boundary, and templates rewrite the last generation header.
SLACK_TOKENS = 32
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}


@dataclass
class Turn:
    prompt_tokens: int
    cached_tokens: int
    previous_prompt_tokens: int
    asked_for: str | None
    called: list[str]

    @property
    def hit(self):
        return self.cached_tokens >= self.previous_prompt_tokens - SLACK_TOKENS


def tools_of(conversations):
    """The file lists no tools, so their schemas are made from the calls, with short values."""
    parameters = {}
    for message in (message for messages in conversations for message in messages):
        for call in message.get("tool_calls") or ():
            known = parameters.setdefault(call["function"]["name"], {})
            for name, value in json.loads(call["function"]["arguments"]).items():
                known[name] = _schema_of(value)
    closed = {"type": "object", "additionalProperties": False}
    functions = [
        {"name": name, "parameters": {**closed, "properties": each, "required": list(each)}}
        for name, each in sorted(parameters.items())
    ]
    return [{"type": "function", "function": function} for function in functions]


def replay(client, model, messages, tools):
    """Ends early if the conversation outgrows the model's context."""
    turns = []
    try:
        for turn in _turns(client, model, messages, tools):
            turns.append(turn)
    except openai.BadRequestError as error:
        if error.code != "context_length_exceeded":
            raise
    return turns


def _turns(client, model, messages, tools):
    previous = 0
    for end, recorded in enumerate(messages):
        if recorded["role"] != "assistant":
            continue
        name = next((call["function"]["name"] for call in recorded.get("tool_calls") or ()), None)
        with client.chat.completions.stream(
            model=model,
            messages=messages[:end],
            tools=tools,
            tool_choice={"type": "function", "function": {"name": name}} if name else "auto",
            max_completion_tokens=600 if name else 8,
            stream_options={"include_usage": True},
            extra_body={"chat_template_kwargs": {"enable_thinking": False}},
        ) as stream:
            reply = stream.until_done().current_completion_snapshot
        functions = [call.function for call in reply.choices[0].message.tool_calls or ()]
        called = [f.name for f in functions if isinstance(json.loads(f.arguments), dict)]
        sizes = reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens
        yield Turn(*sizes, previous, name, called)
        previous = reply.usage.prompt_tokens


def _schema_of(value):
    kind = _TYPES.get(type(value), "object")
    bounds = {
        "string": {"maxLength": 12},
        "integer": {"minimum": 0, "maximum": 9999},
        "number": {"minimum": 0, "maximum": 9999, "multipleOf": 0.01},
        "array": {"maxItems": 0},
        "object": {"additionalProperties": False},
    }
    return {"type": kind, **bounds.get(kind, {})}


def main(path, url, count=None):
    conversations = [each["traj"] for each in json.loads(Path(path).read_text())]
    tools, client = tools_of(conversations), openai.OpenAI(base_url=url, api_key="none")
    model = client.models.list().data[0].id
    conversations = conversations[: count and int(count)]
    played = [replay(client, model, each, tools) for each in conversations]
    recorded = sum(message["role"] == "assistant" for each in conversations for message in each)
    turns = [turn for each in played for turn in each]
    later = [turn for each in played for turn in each[1:]]
    calls = [turn for turn in turns if turn.asked_for]
    share = sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns)
    print(f"{len(played)} conversations, {len(turns)} of whose {recorded} turns fit the context")
    print(f"{share:.1%} of prompt tokens hit")
    print(f"{sum(turn.hit for turn in later)} of {len(later)} later turns hit the one before")
    print(f"{sum(t.called == [t.asked_for] for t in calls)} of {len(calls)} calls were made")


if __name__ == "__main__":
    main(*sys.argv[1:])
