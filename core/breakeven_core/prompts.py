"""Request body → prompt tokens. Routers and engines run this same code, so their hashes agree."""

import contextlib
import inspect
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from breakeven_core import conversation
from breakeven_core.errors import ModelError, RequestError
from breakeven_core.hashing import Tokens, as_tokens
from breakeven_core.segments import SegmentEncoder

Body = dict[str, Any]

# Tokenizing takes about a hundred times the text's size in memory. So a text that looks too long
# for the model is first counted a slice at a time, which stops as soon as the answer is known.
_SLICE_CHARS = 1 << 17
_USUAL_CHARS_PER_TOKEN = 5
_MOST_CHARS_PER_TOKEN = 16  # on average. Only runs of one character come near it.
_TOKENS_PER_CUT = 64  # more than a cut between slices can add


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
        self.chat_template = str(self._template.chat_template or "")
        """Its source. Where a model has several, all of them."""
        self.knows_tools = bool(re.search(r"\btools\b", self.chat_template))
        parameters = inspect.signature(self._template.apply_chat_template).parameters
        self._reserved = frozenset({*parameters, "self", "messages"} - {"documents"})
        self._segments = SegmentEncoder(
            self.tokenizer, f"{self.chat_template} {self._template.eos_token}"
        )
        self.start = self._encode("", special=True)
        """What the tokenizer adds to every plain prompt."""
        self._adds_only_a_start = self._encode("a", special=True) == self.start + self._encode("a")
        self._takes_two_systems = self._renders("system", "system", "user")

    def completion(
        self, body: Body, *, max_tokens: int | None = None, salt: str | None = None
    ) -> Prompt:
        """A text far over `max_tokens` is refused early. The exact check is the caller's.

        With a `salt`, the turns of a conversation that the client has rendered are remembered.
        """
        prompt = plain_prompt(body)
        if not isinstance(prompt, str):
            return Prompt(prompt)
        self._refuse_huge(prompt, max_tokens)
        if salt is not None and self._adds_only_a_start and self._segments.has_turns(prompt):
            return Prompt(self.start + self._segments.encode(prompt, salt))
        return Prompt(self._encode(prompt, special=True))

    def chat(
        self,
        body: Body,
        *,
        resume_points: bool = False,
        max_tokens: int | None = None,
        salt: str = "",
        keep_calls: bool = True,
    ) -> Prompt:
        """Resume points cost two more renderings, and only hybrid models need them.

        Without `keep_calls`, earlier calls are lost where the template knows none, as in vLLM.
        """
        messages, arguments = self._template_inputs(body, keep_calls)
        text = self._render(messages, arguments, header=True)
        self._refuse_huge(text, max_tokens)
        tokens = self._segments.encode(text, salt)
        if not resume_points:
            return Prompt(tokens)
        header = text[_shared_length(text, self._render(messages, arguments, header=False)) :]
        before_header = len(tokens) - len(self._encode(header))
        system = self._segments.encode(self._system_text(messages, arguments, text), salt)
        return Prompt(tokens, (len(system), before_header))

    def _template_inputs(self, body: Body, keep_calls: bool) -> tuple[list[Body], Body]:
        if not self.chat_template:
            raise RequestError("this model has no chat template: use /v1/completions")
        messages, tools = conversation.template_messages(body), conversation.template_tools(body)
        conversation.fit_to_template(messages, self.chat_template)
        if not self._takes_two_systems:
            messages = conversation.with_one_system_message(messages)
        would_lose_calls = "tool_calls" not in self.chat_template and any(
            "tool_calls" in message for message in messages
        )
        if not self.knows_tools and (tools or (keep_calls and would_lose_calls)):
            messages, tools = conversation.with_tools_as_text(messages, tools), None
        arguments = conversation.template_arguments(body, self.chat_template, self._reserved)
        return messages, {**arguments, "tools": tools}

    def _system_text(self, messages: list[Body], arguments: Body, text: str) -> str:
        """What every conversation with this system prompt and these tools shares."""
        system = messages[:1] if messages[0]["role"] in ("system", "developer") else []
        other = [*system, {"role": "user", "content": "\x1f"}]
        return text[: _shared_length(text, self._render(other, arguments, header=False))]

    def _refuse_huge(self, text: str, max_tokens: int | None) -> None:
        if max_tokens is None or len(text) < _SLICE_CHARS + max_tokens * _USUAL_CHARS_PER_TOKEN:
            return
        at_least, most_chars = 0, _SLICE_CHARS + max_tokens * _MOST_CHARS_PER_TOKEN
        for start in range(0, len(text), _SLICE_CHARS):
            at_least += len(self._encode(text[start : start + _SLICE_CHARS])) - _TOKENS_PER_CUT
            if at_least > max_tokens:
                raise too_long(at_least, max_tokens)
            if len(text) > most_chars:
                raise RequestError(
                    f"the prompt has {len(text)} characters, but this model's maximum context "
                    f"length is {max_tokens} tokens, or {most_chars} characters: shorten it",
                    code="context_length_exceeded",
                )

    def _renders(self, *roles: str) -> bool:
        try:
            self._render([{"role": role, "content": "a"} for role in roles], {}, header=True)
        except RequestError:
            return False
        return True

    def _render(self, messages: list[Body], arguments: Body, *, header: bool) -> str:
        try:
            text = self._template.apply_chat_template(
                messages, add_generation_prompt=header, tokenize=False, **arguments
            )
        except Exception as error:  # a template is a program, and the messages are its input
            raise RequestError(
                f"the model's chat template refused these messages: {str(error)[:300]}",
                param="messages",
            ) from error
        return str(text)

    def _encode(self, text: str, *, special: bool = False) -> Tokens:
        # Unlike `encode`, the batch call lets go of the GIL.
        return as_tokens(
            self.tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids
        )


def plain_prompt(body: Body) -> "str | Tokens":
    prompt = body.get("prompt")
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list) and set(map(type, prompt)) <= {int}:
        with contextlib.suppress(OverflowError):
            return as_tokens(prompt)
    raise RequestError("prompt must be one string or one list of token ids", param="prompt")


def too_long(prompt_tokens: int, max_tokens: int) -> RequestError:
    return RequestError(
        f"the prompt has at least {prompt_tokens} tokens, but this model's maximum context length "
        f"is {max_tokens} tokens, the reply included: shorten the prompt",
        code="context_length_exceeded",
    )


def _shared_length(one: str, other: str) -> int:
    if one.startswith(other):
        return len(other)
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071
