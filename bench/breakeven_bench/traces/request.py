"""One request of a trace, whatever format it came in."""

from dataclasses import dataclass, replace

from breakeven_core.protocol import Flaw
from breakeven_core.shadow import Keys


@dataclass(slots=True)
class TraceRequest:
    prompt_tokens: int
    output_tokens: int
    keys: Keys
    """One for each block. Equal keys mean equal prompts up to there."""
    block_size: int
    time: float = 0
    """Seconds since the first request."""
    ends_in_a_key: bool = False
    """The last key stands for all that is left of the prompt, even if that is under a block."""
    resume_points: tuple[int, ...] = ()
    flaws: tuple[Flaw, ...] | None = None

    @property
    def keyed_tokens(self) -> int:
        """A prompt length at which a cache looks up every key that can hit."""
        return len(self.keys) * self.block_size + 1 if self.ends_in_a_key else self.prompt_tokens

    def in_blocks_of(self, block_size: int) -> "TraceRequest":
        """Keys are chained, so every nth one stands for a block n times as large."""
        if block_size == self.block_size:
            return self
        step = block_size // self.block_size
        keys = self.keys[step - 1 :: step]
        return replace(self, keys=keys, block_size=block_size, ends_in_a_key=False)
