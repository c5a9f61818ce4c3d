"""A request inside the engine, and the piece of it that one step computes."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from breakeven_core.hashing import Tokens
from breakeven_engine.messages import Logprobs, Sampling

NO_SLOT = -1
# A prefill chunk writes at most this many states: its checkpoints, then its own.
MAX_SAVES = 6


@dataclass(slots=True, eq=False)
class Checkpoint:
    """A hybrid model's recurrent state after exactly `depth` blocks."""

    digest: bytes
    depth: int
    slot: int
    below: "Checkpoint | None"
    """An earlier checkpoint on the same path: what a request would fall back on."""
    rank: int = 0


class Restoring(Protocol):
    @property
    def waits(self) -> bool:
        """For a lower tier to answer, or to deliver."""


@dataclass(slots=True, eq=False)
class Sequence:
    id: int
    tokens: Tokens
    """The prompt, then the output so far."""
    prompt_tokens: int
    sampling: Sampling
    salt: str = ""
    resume_points: tuple[int, ...] = ()

    computed: int = 0
    """Tokens that launched steps have consumed. Steps run in order, so these count as done."""
    pending: int = 0
    """Tokens that launched steps have sampled and the host has not seen yet."""
    cached_tokens: int | None = None
    """The hit at first admission."""
    finished: bool = False
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    guided: bool = False
    mask: bytes | None = None
    """A bit for each token that its grammar allows next. The step that samples takes it."""

    # Memory, held while it runs.
    row: int = -1
    pages: list[int] = field(default_factory=list)
    uploaded_pages: int = 0
    shared_tokens: int = 0
    """KV below this position came from the cache, and is never written again."""
    slot: int = NO_SLOT
    counted: bool = False
    """Whether its row holds the token counts that penalties read."""

    # The prefix cache's notes, empty while caching is off.
    digests: list[bytes] = field(default_factory=list)
    parent: bytes = b""
    """What its next block chains from."""
    restoring: Restoring | None = None
    published: int = 0
    wanted_checkpoints: list[int] = field(default_factory=list)
    last_checkpoint: Checkpoint | None = None
    spares: list[tuple[int, int]] = field(default_factory=list)
    """(depth, slot) of the states at the reply's latest block boundaries, oldest first."""

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def ready(self) -> bool:
        """Whether a step may take it. Others go ahead of one that is not."""
        if self.restoring and self.restoring.waits:
            return False
        return not self.guided or self.mask is not None


@dataclass(slots=True, eq=False)
class Chunk:
    """Positions `start` to `end` of one sequence."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
    source_slot: int
    """The state to start from. The state at `end` goes to the sequence's own slot."""
    saves: list[tuple[int, int]] | None = None
    """(position, slot) for each state that is exported on the way."""


class SharedPrefix(NamedTuple):
    members: list[int]
    """Indices into a plan's decodes."""
    tokens: int


@dataclass(slots=True)
class Plan:
    """One step. The runner must launch it before the scheduler is called again."""

    decodes: list[Chunk]
    prefills: list[Chunk]
    new_slots: dict[int, list[int]]
    """The pages of each state slot that was made, or got a new owner, since the last step."""
    shared: list[SharedPrefix] = field(default_factory=list)
