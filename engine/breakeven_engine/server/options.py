"""The fields of a completion request, besides its prompt."""

import secrets
from array import array
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from breakeven_core.errors import ModelError, RequestError
from breakeven_engine.messages import Sampling
from breakeven_engine.server.schemas import Schema
from breakeven_engine.server.unsupported import refuse_unsupported

_MOST_LOGPROBS = 20
_MOST_ITEMS = {"stop": 64, "stop_token_ids": 1024, "logit_bias": 4096}
# All of a request's replies are in memory at once, at about 400 bytes for each logprob.
_MOST_REPLY_TOKENS = 1 << 21
_MOST_REPLY_LOGPROBS = 1 << 20
# Below this, dividing by the temperature overflows, and sampling is greedy in any case.
_COLDEST = 1e-5
_MODEL_DEFAULTS = (
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)

StopString = Annotated[str, Field(max_length=1024)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = False


class NamedSchema(_Strict):
    rules: Schema | None = Field(None, alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    rules: Schema | None = Field(None, alias="schema")
    """Where clients of llama.cpp put it."""

    @property
    def enforced(self) -> Schema | None:
        if self.type == "text":
            return None
        rules = self.json_schema.rules if self.json_schema else self.rules
        if rules is None and self.type == "json_schema":
            raise RequestError(
                "response_format.json_schema.schema is missing", param="response_format"
            )
        return {"type": "object"} if rules is None else rules


class Options(_Strict):
    prompt_fields: ClassVar[tuple[str, ...]] = ()

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=128)
    temperature: float = Field(1, ge=0, le=100)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=1 << 31)
    min_p: float = Field(0, ge=0, le=1)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float = Field(1, ge=0.01, le=100)
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat = ResponseFormat()
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 63)
    stop: list[StopString] = []
    stop_token_ids: list[Annotated[int, Field(ge=0, lt=1 << 31)]] = []
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str = Field("", max_length=1024)

    @classmethod
    def parse(cls, body: dict[str, Any], defaults: dict[str, Any]) -> Self:
        given = defaults | {name: value for name, value in body.items() if value is not None}
        refuse_unsupported(given, frozenset((*cls.model_fields, *cls.prompt_fields)))
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        for name, most in _MOST_ITEMS.items():  # pydantic would first check every one
            if isinstance(items := given.get(name), list | dict) and len(items) > most:
                raise RequestError(f"{name} is over the limit of {most} items", param=name)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            name = ".".join(str(part)[:40] for part in problem["loc"] if part != "[key]")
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

    def samplings(
        self, prompt_tokens: int, max_model_len: int, eos: frozenset[int], bias: dict[int, float]
    ) -> list[Sampling]:
        """One for each of the `n` replies."""
        first = Sampling(
            max_tokens=max(self._reply_tokens(prompt_tokens, max_model_len), 1),
            temperature=self.temperature if self.temperature >= _COLDEST else 0,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            seed=secrets.randbits(63) if self.seed is None else self.seed,
            stop_tokens=frozenset(self.stop_token_ids).union(() if self.ignore_eos else eos),
            has_stop_strings=bool(self.stop),
            logprobs=self.alternatives,
            score_prompt=self.echoes and self.alternatives is not None,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            biased_tokens=array("q", bias).tobytes(),
            bias=array("f", bias.values()).tobytes(),
        )
        # Not seed + 1, or requests with neighbouring seeds would share their replies.
        seeds = [hash((first.seed, index)) for index in range(1, self.n)]
        return [first, *(msgspec.structs.replace(first, seed=seed) for seed in seeds)]

    def _reply_tokens(self, prompt_tokens: int, max_model_len: int) -> int:
        room, limit = max_model_len - prompt_tokens, self.token_limit
        least = 1 if limit is None else limit
        if room < least:
            reply = f" and max_tokens asks for {limit} more" if room > 0 else ""
            raise RequestError(
                f"the prompt has {prompt_tokens} tokens{reply}, but this model's maximum context "
                f"length is {max_model_len} tokens, reply included",
                param="max_tokens" if room > 0 else None,
                code="context_length_exceeded",
            )
        most, unit, each = _MOST_REPLY_TOKENS, "tokens", self.n
        if self.alternatives is not None:
            most, unit, each = _MOST_REPLY_LOGPROBS, "logprobs", self.n * (self.alternatives + 1)
        allowed = most // each - prompt_tokens * self.echoes
        if allowed < least:
            raise RequestError(
                f"the replies would be over the limit of {most} {unit} in all: "
                "lower n, max_tokens or the number of logprobs",
                param="max_tokens",
            )
        return min(room, allowed, self._default_limit(room)) if limit is None else limit

    def _default_limit(self, room: int) -> int:
        return room


class ChatOptions(Options):
    prompt_fields = ("messages", "tools", "chat_template_kwargs", "reasoning_effort")

    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=_MOST_LOGPROBS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None


class TextOptions(Options):
    prompt_fields = ("prompt",)

    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=_MOST_LOGPROBS)
    echo: bool = False

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def echoes(self) -> bool:
        return self.echo

    def _default_limit(self, room: int) -> int:
        return 16  # as in OpenAI's API


def model_defaults(folder: Path) -> dict[str, Any]:
    """The sampling that the model's makers recommend, for fields that a request leaves out."""
    path = folder / "generation_config.json"
    if not path.is_file():
        return {}
    try:
        config = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
        defaults = {name: config[name] for name in _MODEL_DEFAULTS if config.get(name) is not None}
        Options.parse({}, defaults)
    except (msgspec.DecodeError, RequestError) as error:
        raise ModelError(f"generation_config.json in {folder} is not valid: {error}") from None
    return defaults
