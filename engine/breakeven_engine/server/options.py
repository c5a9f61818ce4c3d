"""The fields of a completion request, besides its prompt."""

import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from breakeven_core.errors import RequestError
from breakeven_engine.messages import Sampling

_MOST_LOGPROBS = 20
# Below this, dividing by the temperature overflows, and sampling is greedy in any case.
_COLDEST = 1e-5

# Fields that would change the answer, with the values at which they do not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "min_p": (0,),
    "min_tokens": (0,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "function_call": ("none",),
    "suffix": ("",),
    "reasoning_effort": (),
    "modalities": (["text"],),
    "structured_outputs": (),
    "use_beam_search": (False,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "truncate_prompt_tokens": (),
    "prompt_logprobs": (),
    "guided_json": (),
    "guided_choice": (),
    "guided_regex": (),
    "guided_grammar": (),
    "documents": ([],),
    "add_special_tokens": (),
    "bad_words": ([],),
    "allowed_token_ids": (),
}

StopString = Annotated[str, Field(max_length=1024)]


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Options(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1, ge=0, le=100)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=1 << 31)
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 63)
    stop: list[StopString] = Field([], max_length=64)
    stop_token_ids: list[Annotated[int, Field(ge=0, lt=1 << 31)]] = Field([], max_length=1024)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str = Field("", max_length=1024)

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        given = {name: value for name, value in body.items() if value is not None}
        for name in _UNSUPPORTED.keys() & given.keys():
            if given[name] not in _UNSUPPORTED[name]:
                raise RequestError(f"{name} is not supported: leave it out", param=name)
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            name = ".".join(map(str, problem["loc"]))
            raise RequestError(f"{name}: {problem['msg']}", param=name) from None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """How many top logprobs to report. None: no logprobs at all."""
        return None

    @property
    def echoes(self) -> bool:
        return False

    def sampling(self, prompt_tokens: int, max_model_len: int, eos: frozenset[int]) -> Sampling:
        room, limit = max_model_len - prompt_tokens, self.token_limit
        if room < (1 if limit is None else limit):
            reply = f" and max_tokens asks for {limit} more" if room > 0 else ""
            raise RequestError(
                f"the prompt has {prompt_tokens} tokens{reply}, but this model's maximum context "
                f"length is {max_model_len} tokens, reply included",
                param="max_tokens" if room > 0 else None,
                code="context_length_exceeded",
            )
        return Sampling(
            max_tokens=min(room, self._default_limit(room)) if limit is None else max(limit, 1),
            temperature=self.temperature if self.temperature >= _COLDEST else 0,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            seed=secrets.randbits(63) if self.seed is None else self.seed,
            stop_tokens=frozenset(self.stop_token_ids).union(() if self.ignore_eos else eos),
            has_stop_strings=bool(self.stop),
            logprobs=self.alternatives,
            score_prompt=self.echoes and self.alternatives is not None,
        )

    def _default_limit(self, room: int) -> int:
        return room


class ChatOptions(Options):
    max_completion_tokens: int | None = Field(None, ge=1)
    echo: Literal[False] = False
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MOST_LOGPROBS)

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None


class TextOptions(Options):
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=_MOST_LOGPROBS)
    echo: bool = False

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo

    def _default_limit(self, room: int) -> int:
        return 16  # as in OpenAI's API
