"""Request body → prompt tokens. Routers and engines run this same code, so their hashes agree."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from breakeven_core.errors import ModelError, RequestError
from breakeven_core.hashing import Tokens, as_tokens

Body = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: Tokens
    resume_points: tuple[int, ...] = ()
    """Token positions at which later prompts are likely to part from this one."""


class Prompter:
    """One model's chat template and tokenizer. Calls block, but may run in several threads."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer  # seconds to import, so not at start-up

        if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.json")):
            raise ModelError(f"{folder} has no tokenizer.json")
        try:
            self._template = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # tokenizers raises plain Exceptions
            raise ModelError(f"the tokenizer in {folder} cannot be loaded: {error}") from error
        self.tokenizer = self._template.backend_tokenizer
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.eos_token_id: int | None = self._template.eos_token_id

    def completion(self, body: Body) -> Prompt:
        prompt = body.get("prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, str):
            return Prompt(self._encode(prompt, special=True))
        if isinstance(prompt, list):
            try:
                return Prompt(as_tokens(prompt))
            except (TypeError, OverflowError):
                pass
        raise RequestError("prompt must be one string or one list of token ids", param="prompt")

    def chat(self, body: Body, *, resume_points: bool = False) -> Prompt:
        """Resume points cost two more renderings, and only hybrid models need them."""
        messages = body.get("messages")
        if not isinstance(messages, list) or not messages:
            raise RequestError("messages must be a list with a message in it", param="messages")
        messages = [_for_template(message, index) for index, message in enumerate(messages)]
        text = self._render(body, messages, header=True)
        tokens = self._encode(text)
        if not resume_points:
            return Prompt(tokens)
        header = text[_shared_length(text, self._render(body, messages, header=False)) :]
        before_header = len(tokens) - len(self._encode(header))
        return Prompt(tokens, (self._system_tokens(body, messages, text), before_header))

    def _system_tokens(self, body: Body, messages: list[Body], text: str) -> int:
        """The length of what every conversation with this system prompt and these tools shares."""
        system = messages[:1] if messages[0]["role"] in ("system", "developer") else []
        other = self._render(body, [*system, {"role": "user", "content": "\x1f"}], header=False)
        return len(self._encode(text[: _shared_length(text, other)]))

    def _render(self, body: Body, messages: list[Body], *, header: bool) -> str:
        if not self._template.chat_template:
            raise RequestError("this model has no chat template: use /v1/completions")
        try:
            text = self._template.apply_chat_template(
                messages, tools=body.get("tools"), add_generation_prompt=header, tokenize=False
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RequestError(
                f"the model's chat template refused these messages: {error}", param="messages"
            ) from error
        return str(text)

    def _encode(self, text: str, *, special: bool = False) -> Tokens:
        # Unlike `encode`, the batch call lets go of the GIL.
        return as_tokens(
            self.tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids
        )


def _shared_length(one: str, other: str) -> int:
    if one.startswith(other):
        return len(other)
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _for_template(message: object, index: int) -> Body:
    """Templates expect content as one string and tool arguments as objects."""
    where = f"messages[{index}]"
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RequestError(f"{where} must be an object with a role", param=where)
    shaped = {**message, "content": _text_of(message.get("content"), where)}
    if calls := shaped.pop("tool_calls", None):
        try:
            shaped["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
        except (TypeError, KeyError, ValueError, AttributeError, RecursionError):
            raise RequestError(
                f"{where}.tool_calls must list functions whose arguments are JSON", param=where
            ) from None
    return shaped


def _text_of(content: object, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise RequestError(f"{where}.content must be a string or a list of text parts", param=where)


def _with_parsed_arguments(call: Body) -> Body:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    return {**call, "function": {**call["function"], "arguments": arguments}}
