"""Which tokens each guided request may sample next, by llguidance.

Masks are computed in threads, and a request sits out the steps for which its mask is not ready. So
a slow grammar slows only its own request. The server has already compiled each grammar once, in a
process of its own, and refused those that take too long.
"""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from breakeven_engine.messages import UseTokenizer
from breakeven_engine.sequence import Sequence

_LIMITS = LLParserLimits(max_lexer_states=50_000, verbose_errors=False)  # about 20 MB
_MOST_COMPILED = 32
_MOST_RESTARTS = 2
# A step waits this long for the masks that the last one made due. Most take under 0.1 ms.
_PATIENCE_SECONDS = 0.002
_SLOW_SECONDS = 0.005
_STACK_BYTES = 256 << 20  # llguidance recurses, and an overflow would end the process


class _Unfollowable(Exception):
    pass


@dataclass(slots=True)
class _Guide:
    """One request's place in its grammar. Only one thread at a time has it."""

    key: tuple[str, str]
    """Its salt and grammar. Timing must not tell one tenant of another's schemas."""
    compiled: LLMatcher | None = None
    matcher: LLMatcher | None = None
    slow: bool = False
    restarts: int = 0

    def after(self, tokens: list[int]) -> bytes:
        assert self.matcher
        begun = time.thread_time()
        self.matcher.consume_tokens(tokens)
        mask = _mask(self.matcher)
        self.slow = time.thread_time() - begun > _SLOW_SECONDS
        return mask


class Guides:
    def __init__(self) -> None:
        self._tokenizer: LLTokenizer | str = "the engine has no tokenizer"
        self._guides: dict[Sequence, _Guide] = {}
        self._masks: dict[Sequence, Future[bytes]] = {}
        self._fresh: list[Future[bytes]] = []
        self._compiled: dict[tuple[str, str], LLMatcher] = {}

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
        sequence.guided = True
        guide = self._guides[sequence] = _Guide((sequence.salt, grammar))
        self._masks[sequence] = self._compiling.submit(self._begin, guide, [])

    def advance(self, sequence: Sequence, token: int) -> None:
        guide = self._guides[sequence]
        lane = self._slow if guide.slow else self._quick
        self._masks[sequence] = mask = lane.submit(guide.after, [token])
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
                guide = self._guides[sequence]
                if guide.restarts == _MOST_RESTARTS:
                    stuck.append((sequence, str(error)))
                    continue
                guide.restarts += 1
                reply = sequence.tokens[sequence.prompt_tokens :].tolist()
                self._masks[sequence] = self._compiling.submit(self._begin, guide, reply)
        return stuck

    def _begin(self, guide: _Guide, tokens: list[int]) -> bytes:
        """Copies of a matcher share its lexer, which learns from each and fails for all once full.

        So a guide that has failed goes on from a newer one.
        """
        if isinstance(self._tokenizer, str):
            raise _Unfollowable(self._tokenizer)
        compiled = self._compiled.pop(guide.key, None)
        if compiled is None or compiled is guide.compiled:
            compiled = LLMatcher(self._tokenizer, guide.key[1], log_level=0, limits=_LIMITS)
        self._compiled[guide.key] = compiled
        if len(self._compiled) > _MOST_COMPILED:
            del self._compiled[next(iter(self._compiled))]
        guide.compiled, guide.matcher = compiled, compiled.deep_copy()
        return guide.after(tokens)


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
