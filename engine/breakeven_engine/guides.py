"""Which tokens each guided request may sample next, by llguidance.

Masks are computed in threads, and a request sits out the steps for which its mask is not ready. So
a slow grammar slows only its own request. The server has already compiled each grammar once, in a
process of its own, and refused those that take too long.
"""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from breakeven_engine.messages import UseTokenizer
from breakeven_engine.sequence import Sequence

_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)  # about 2 kB a state
# A step waits this long for the masks that the last one made due. Most take under 0.1 ms.
_PATIENCE_SECONDS = 0.002
_SLOW_SECONDS = 0.005
_STACK_BYTES = 256 << 20  # llguidance recurses, and an overflow would end the process


class _Unfollowable(Exception):
    pass


@dataclass(slots=True)
class _Guide:
    """One request's place in its grammar. Only one thread at a time has it."""

    matcher: LLMatcher | None = None
    """Until the first token, the compiled grammar that other requests share."""
    started: bool = False
    slow: bool = False

    def after(self, token: int) -> bytes:
        assert self.matcher
        begun = time.thread_time()
        if not self.started:
            self.matcher, self.started = self.matcher.deep_copy(), True
        self.matcher.consume_token(token)
        mask = _mask(self.matcher)
        self.slow = time.thread_time() - begun > _SLOW_SECONDS
        return mask


class Guides:
    def __init__(self) -> None:
        self._tokenizer: LLTokenizer | str = "the engine has no tokenizer"
        self._guides: dict[Sequence, _Guide] = {}
        self._masks: dict[Sequence, Future[bytes]] = {}
        self._fresh: list[Future[bytes]] = []
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def __len__(self) -> int:
        return len(self._guides)

    def prepare(self, given: UseTokenizer) -> None:
        # A lane for each kind of job, so that quick ones never queue behind slow ones.
        self._quick, self._slow, self._compiling = (_lane() for _ in range(3))
        try:
            self._tokenizer = LLTokenizer(given.json, given.vocab_size, given.end_tokens or None)
        except ValueError as error:
            self._tokenizer = f"this model's tokenizer cannot be guided: {error}"

    def start(self, sequence: Sequence, grammar: str) -> None:
        guide = self._guides[sequence] = _Guide()

        def first_mask() -> bytes:
            guide.matcher, mask = self._compiled(grammar)
            return mask

        sequence.guided = True
        self._masks[sequence] = self._compiling.submit(first_mask)

    def advance(self, sequence: Sequence, token: int) -> None:
        guide = self._guides[sequence]
        lane = self._slow if guide.slow else self._quick
        self._masks[sequence] = mask = lane.submit(guide.after, token)
        if lane is self._quick:
            self._fresh.append(mask)

    def forget(self, sequence: Sequence) -> None:
        del self._guides[sequence]
        if mask := self._masks.pop(sequence, None):
            mask.cancel()

    def hand_out(self, *, idle: bool) -> list[tuple[Sequence, str]]:
        """Gives sequences the masks that are ready. Returns those that cannot go on, and why."""
        if self._fresh:
            wait(self._fresh, _PATIENCE_SECONDS)
            self._fresh.clear()
        elif idle:
            wait(self._masks.values(), _PATIENCE_SECONDS, "FIRST_COMPLETED")
        stuck = []
        for sequence in [each for each, mask in self._masks.items() if mask.done()]:
            try:
                sequence.mask = self._masks.pop(sequence).result()
            except _Unfollowable as error:
                stuck.append((sequence, str(error)))
        return stuck

    def _compile(self, grammar: str) -> tuple[LLMatcher, bytes]:
        if isinstance(self._tokenizer, str):
            raise _Unfollowable(self._tokenizer)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        return matcher, _mask(matcher)


def _mask(matcher: LLMatcher) -> bytes:
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise _Unfollowable(matcher.get_error().partition("\n")[0][:300])
    return mask


def _lane() -> ThreadPoolExecutor:
    usual = threading.stack_size(_STACK_BYTES)
    lane = ThreadPoolExecutor(1, "guide")
    lane.submit(int).result()  # starts its thread, with that stack
    threading.stack_size(usual)
    return lane
