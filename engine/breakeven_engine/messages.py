"""What the HTTP server and the worker process say to each other, as length-prefixed msgpack."""

import struct

import msgspec

from breakeven_core.protocol import EngineState, TierChange, TierName
from breakeven_core.settings import EngineSettings

LENGTH = struct.Struct("<I")


def framed(message: object) -> bytes:
    data = msgspec.msgpack.encode(message)
    return LENGTH.pack(len(data)) + data


class Launch(msgspec.Struct):
    """The worker's one argument, as JSON."""

    model: str
    revision: str | None
    caching: bool
    threads: int | None
    settings: dict[str, object]
    pinned_prefixes: str | None = None
    """The path of a JSON list of system prompts."""

    @property
    def engine_settings(self) -> EngineSettings:
        return EngineSettings.model_validate(self.settings)


class Sampling(msgspec.Struct, frozen=True):
    max_tokens: int
    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    seed: int = 0
    stop_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None
    """How many alternatives to report with each token's logprob. None reports nothing."""
    score_prompt: bool = False
    has_stop_strings: bool = False
    """The server may then end the reply a few tokens before the worker has got to."""
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    biased_tokens: bytes = b""
    """As int64, with what `bias` adds to their logits as float32."""
    bias: bytes = b""

    @property
    def penalizes(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Submit(msgspec.Struct, tag=True):
    id: int
    tokens: bytes
    sampling: Sampling
    salt: str = ""
    resume_points: tuple[int, ...] = ()
    grammar: str = ""
    """In llguidance's format. The reply must follow it."""


class Stop(msgspec.Struct, tag=True):
    """Ends a request from outside."""

    id: int
    output_tokens: int | None = None
    """How much of the output the client got, up to a stop string. None if it hung up."""


class SetCaching(msgspec.Struct, tag=True):
    enabled: bool
    fill: bool = False


class UseTokenizer(msgspec.Struct, tag=True):
    """Comes once, before any request with a grammar."""

    json: str
    vocab_size: int
    end_tokens: list[int]


class Flush(msgspec.Struct, tag=True):
    """Finishes the writes to the tiers that outlive the engine."""


class Switched(msgspec.Struct, tag=True):
    """Answers `SetCaching`, after the `Changed` that shows it, `UseTokenizer` and `Flush`."""


class SendSnapshot(msgspec.Struct, tag=True):
    pass


Command = Submit | Stop | SetCaching | UseTokenizer | Flush | SendSnapshot


class Logprobs(msgspec.Struct, array_like=True):
    chosen: float
    top: list[tuple[int, float]]


class Output(msgspec.Struct, array_like=True, gc=False):
    """One generated token."""

    id: int
    token: int
    cached_tokens: int
    finish_reason: str | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None
    """For prompt tokens from the second on. Comes with the first output."""
    error: str | None = None
    """Why its grammar cannot be followed any further. There is no token then."""


class Outputs(msgspec.Struct, tag=True):
    outputs: list[Output]


class Ready(msgspec.Struct, tag=True):
    vocab_size: int
    stop_tokens: frozenset[int]
    step_tokens: int
    """The most tokens in one step."""


class Changed(msgspec.Struct, tag=True):
    """Becomes a `CacheEvent`."""

    state: EngineState
    stored: list[int] = []
    removed: list[int] = []
    snapshot: bool = False
    requested: bool = False
    """A snapshot for new subscribers, which the others do not need."""
    tiers: dict[TierName, TierChange] = {}


class Failed(msgspec.Struct, tag=True):
    message: str


Report = Outputs | Ready | Changed | Switched | Failed
