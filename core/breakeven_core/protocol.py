"""What engines, routers and the control loop say to each other.

Every engine speaks this, whatever runs the model. When `BREAKEVEN_ENGINE_TOKEN` is set, all paths
but the probes and `/metrics` need it as a bearer token.
"""

from typing import Literal

import msgspec

from breakeven_core.cost import CostModel

ENGINE_TOKEN_VARIABLE = "BREAKEVEN_ENGINE_TOKEN"
API_KEY_VARIABLE = "BREAKEVEN_API_KEY"

# Engine: GET gives `EngineState` as JSON, or 503 while the model loads.
STATE_PATH = "/engine/state"
# Engine: PUT `CachingSwitch` as JSON. The reply is the `EngineState` once the switch has been made.
CACHING_PATH = "/engine/caching"
# Engine that cannot toggle live: PUT a benchmark's `CostModel` as JSON. The reply is as above.
COST_PATH = "/engine/cost"
# Engine: a WebSocket of msgpack `CacheEvent`s, a snapshot first; 503 while the model loads.
EVENTS_PATH = "/engine/events"
# Router: GET `?model=NAME&after=SEQUENCE` gives a msgpack `TrafficPage`.
TRAFFIC_PATH = "/router/traffic"
# vLLM's other APIs, which routers and adapters pass on. They take a `Handoff` too.
PASSED_PATHS = (
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/embeddings",
    "/tokenize",
    "/detokenize",
)

ENGINE_HEADER = "x-breakeven-engine"
# A router that has tokenized a prompt appends a msgpack `Handoff` to the client's JSON body, and
# gives the JSON's length in bytes here.
HANDOFF_HEADER = "x-breakeven-handoff"
# The engine then ends a successful reply, streamed or whole, with this byte and a msgpack
# `Receipt`, in the same write as the client's last bytes. JSON never holds a raw NUL, so a router
# passes replies through without parsing them.
RECEIPT_MARK = b"\0"


class Handoff(msgspec.Struct):
    tokens: bytes = b""
    """The prompt's ids, from `Tokens.tobytes()`. Empty: the engine tokenizes for itself."""
    salt: str = ""
    """Replaces the body's `cache_salt`."""
    resume_points: tuple[int, ...] = ()


class Receipt(msgspec.Struct):
    prompt_tokens: int
    cached_tokens: int
    output: bytes
    """The generated ids. The engine caches the whole blocks of prompt + output[:-1]."""
    first_token_seconds: float | None = None
    """From the request's arrival at the engine. A router cannot see this in a whole reply."""
    prompt: bytes = b""
    """The prompt's ids, if the engine made other ones than it was handed."""
    output_tokens: int = 0
    """How many were generated, if `output` is empty because their ids are not known."""


class CacheLayout(msgspec.Struct, frozen=True):
    """All that is needed to hash like an engine and to model its cache."""

    seed: str
    block_size: int
    capacity_blocks: int
    checkpoint_blocks: int = 0
    """The memory that one recurrent state takes, in blocks. Zero for a dense model."""
    block_bytes: int = 0
    """The memory that one block takes. Zero if it is not known."""
    pinned: tuple[tuple[int, int], ...] = ()
    """(blocks, key) of each pinned prefix, longest first. The salt enters the chain after it."""
    plain_lru: bool = False
    """Whether it evicts by age alone, as vLLM does, and not by `breakeven_core.eviction`."""


TierName = Literal["host", "disk", "shared"]


class TierState(msgspec.Struct):
    """A store below the device's cache.

    The host tier takes what the device evicts, so their capacities add up. Disk and the shared
    store keep copies of what the tiers above them hold.
    """

    name: TierName
    capacity_blocks: int
    """A checkpoint takes `checkpoint_blocks` of them. For the shared store, all engines' room."""
    used_blocks: int = 0
    read_seconds_per_block: float = 0
    """Measured. An engine reads a prefix only where that beats computing it."""
    writing: bool = True
    """False while its hits do not repay the writing."""
    hit_tokens: int = 0
    written_blocks: int = 0
    failures: int = 0
    """Reads and writes that failed. Each cost only a miss."""


class EngineLoad(msgspec.Struct):
    running: int = 0
    waiting: int = 0
    prefill_seconds: float = 0
    """The priced prefill that running and waiting requests still need."""
    context_tokens: int = 0
    """The summed length of the running requests."""
    used_blocks: int = 0
    """Blocks that running requests hold. The rest are free or evictable."""


class EngineCounters(msgspec.Struct):
    """Totals since the engine started."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0
    step_seconds: float = 0
    idle_seconds: float = 0
    """Between steps: the device waited for the host although requests were open."""
    decode_steps: int = 0
    decode_tokens: int = 0
    """Over `decode_steps`, this gives the mean decode batch."""

    # The rest move only while caching is on. The tax is `cache_seconds / taxed_seconds` for
    # throughput, and `prefill_cache_seconds / taxed_prefill_seconds` for time to first token.
    cache_seconds: float = 0
    """Work done only because caching is on: hashing, lookup, publishing, eviction and events."""
    taxed_seconds: float = 0
    """What the same requests would have taken with caching off: steps, plus priced hits."""
    prefill_cache_seconds: float = 0
    """The part of `cache_seconds` that comes before a request's first token."""
    taxed_prefill_seconds: float = 0
    """The priced prefill of the whole prompts, hits included."""


class EngineState(msgspec.Struct):
    boot_id: str
    """New at every start. Counters and sequence numbers begin again with it."""
    caching: bool
    toggles_live: bool
    max_model_len: int
    layout: CacheLayout
    cost: CostModel
    load: EngineLoad
    counters: EngineCounters
    device: str = ""
    cuda_graphs: int = 0
    shares_decode: bool = False
    """Whether requests that share cached blocks also read them only once per decode step."""
    tiers: list[TierState] = []
    """Fastest first."""
    is_vllm: bool = False
    """It renders prompts as vLLM does, and serves `PASSED_PATHS`."""
    lora_names: list[str] = []
    """Other names for `model`, each with a cache of its own."""
    ranks: int = 1
    """How many separate caches share `layout.capacity_blocks`: one per data-parallel rank."""


class CachingSwitch(msgspec.Struct):
    enabled: bool
    fill: bool = False
    """Fills free memory with blocks that nothing can hit, so that a benchmark pays for eviction."""


class TierChange(msgspec.Struct):
    stored: list[int] = []
    removed: list[int] = []


class CacheEvent(msgspec.Struct):
    """A change to an engine's cache. One goes out at least every second, to carry `state`.

    No key is in both `stored` and `removed`. Keys are those of `breakeven_core.hashing`, for blocks
    and checkpoints alike.
    """

    sequence: int
    """One more than the last event's. A snapshot may carry any number."""
    state: EngineState
    snapshot: bool = False
    """Forget everything known about this engine first."""
    stored: list[int] = []
    removed: list[int] = []
    tiers: dict[TierName, TierChange] = {}
    """The same for the tiers below the device. Of the shared store, only what this engine used."""


FlawKind = Literal[
    "Timestamp",
    "Identifier",
    "ReorderedTools",
    "ReorderedExamples",
    "ReorderedChunks",
    "Whitespace",
    "OtherTenant",
]


class Flaw(msgspec.Struct, frozen=True):
    """Why a prompt did not match an earlier one that it nearly repeats."""

    kind: FlawKind
    place: str
    """Such as `messages[0], line 3`."""
    tokens: int
    """About how many more would have hit without it."""


class ServedRequest(msgspec.Struct):
    """One finished request, as a router tells the control loop of it. It holds no text."""

    prompt_tokens: int
    output_tokens: int
    cached_tokens: int
    """What the engine really hit."""
    keys: bytes
    """The keys of the whole blocks of prompt + output[:-1], as little-endian uint64."""
    resume_points: tuple[int, ...]
    engine: str
    started_ago: float
    """Seconds from its arrival to the sending of this page, so clocks need not agree."""
    first_token_seconds: float
    seconds: float
    caching: bool = True
    """Whether the engine had caching on."""
    flaws: tuple[Flaw, ...] | None = None
    """None if the router had no time to look for any."""
    choices: int = 1
    """Its `n`. The other fields describe the first."""


class TrafficPage(msgspec.Struct):
    """A router's requests numbered `first`, `first + 1`, …, counting from 1 at each start.

    A router keeps a bounded log, so `first > after + 1` means that some were lost. A reader asks
    again while `more` is set.
    """

    boot_id: str
    first: int
    requests: list[ServedRequest]
    more: bool = False
