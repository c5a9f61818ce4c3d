"""Files in any of the formats → one stream of requests in order of arrival, in bounded memory."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

from breakeven_bench.defaults import MOONCAKE_BLOCK_SIZE, OUTPUT_TOKENS
from breakeven_bench.traces import hashed, logged
from breakeven_bench.traces.lines import bad_line, read_objects
from breakeven_bench.traces.request import TraceRequest
from breakeven_core.errors import BreakevenError, ConfigError
from breakeven_core.prompts import Prompter
from breakeven_core.recorded import TraceHeader

# Logs are written as requests end, so arrivals are out of order by as long as a request lasts.
_REORDER_SECONDS = 600
_REORDER_REQUESTS = 4096
_NEWEST_FIRST_RATIO = 4
_Timed = tuple[float | None, TraceRequest]


class Trace:
    """Several files are read side by side, as those of several routers must be. Read it once."""

    def __init__(
        self,
        paths: Sequence[Path],
        *,
        prompter: Prompter | None = None,
        mooncake_block_size: int = MOONCAKE_BLOCK_SIZE,
        output_tokens: int = OUTPUT_TOKENS,
        advance: Callable[[int], None] = lambda read_bytes: None,
    ) -> None:
        self.paths = paths
        self.header: TraceHeader | None = None
        """Of the engines that served it, if a router recorded it."""
        self.timed = False
        """Without times, every request has the time zero."""
        self._log = logged.LogReader(prompter, output_tokens)
        self._mooncake_block_size = mooncake_block_size
        self._output_tokens = output_tokens
        self._advance = advance
        self._block_size: int | None = None
        self._counts: Counter[str] = Counter()

    def __iter__(self) -> Iterator[TraceRequest]:
        start = None
        for request in heapq.merge(*map(self._in_order, self.paths), key=attrgetter("time")):
            start = request.time if start is None else start
            request.time -= start
            yield request
        if start is None:
            names = ", ".join(map(str, self.paths))
            raise ConfigError(f"there is no chat or completion request in {names}")

    def notes(self) -> list[str]:
        """What had to be assumed or left out, once it has been read."""
        log, counts = self._log, self._counts
        notes = {
            f"Tokens are estimated at {logged.BYTES_PER_TOKEN} bytes each. Give --model for the "
            "real tokenizer and chat template.": log.estimated_tokens,
            f"{log.assumed_outputs:,} requests have no usage.completion_tokens, so their replies "
            f"count as {self._output_tokens} tokens (--output-tokens), or max_tokens if that is "
            "less.": log.assumed_outputs,
            f"{log.with_media:,} requests have pictures or sound, which count as a few tokens "
            "each.": log.with_media,
            "The log names several models. They share no prefix here, but do share the cache's "
            "room: split the log to size each one.": log.several_models,
            f"{counts['skipped']:,} requests for other endpoints were left out.": counts["skipped"],
            f"Time goes back {counts['rewinds']:,} times. Each time, what follows is replayed "
            "after what came before.": counts["rewinds"],
            "The first request has no time, so all are replayed in order at a steady load, and no "
            "decisions over time are shown.": not self.timed,
        }
        return [note for note, applies in notes.items() if applies]

    def _in_order(self, path: Path) -> Iterator[TraceRequest]:
        waiting: list[tuple[float, int, TraceRequest]] = []
        shift, latest, released = 0.0, -math.inf, -math.inf
        previous, steps_back, steps_on = -math.inf, 0, 0

        def release() -> TraceRequest:
            nonlocal released
            time, _, request = heapq.heappop(waiting)
            request.time = released = max(time, released)
            return request

        for position, (written, request) in enumerate(self._requests(path)):
            time = max(latest, 0) if written is None or not self.timed else written + shift
            if written is not None:
                steps_back, steps_on = (
                    steps_back + (written < previous),
                    steps_on + (written > previous),
                )
                previous = written
            too_late = time < max(latest - _REORDER_SECONDS, released)
            if too_late and steps_back > _NEWEST_FIRST_RATIO * steps_on:
                raise ConfigError(
                    f"{path} has its newest requests first: reverse it with `zcat -f FILE | tac`"
                )
            if time < latest - _REORDER_SECONDS:
                self._counts["rewinds"] += 1
                shift, time = shift + latest - time, latest
            latest = max(latest, time)
            heapq.heappush(waiting, (time, position, request))
            while waiting[0][0] < latest - _REORDER_SECONDS or len(waiting) > _REORDER_REQUESTS:
                yield release()
        while waiting:
            yield release()

    def _requests(self, path: Path) -> Iterator[_Timed]:
        for number, line in read_objects(path, self._advance):
            try:
                found = self._parse(line)
            except (BreakevenError, msgspec.ValidationError, RecursionError) as error:
                raise bad_line(path, number, error) from None
            for time, request in found:
                if self._block_size is None:
                    self._block_size, self.timed = request.block_size, time is not None
                if request.block_size != self._block_size:
                    problem = (
                        f"its blocks have {request.block_size} tokens and earlier ones "
                        f"{self._block_size}: analyze them apart"
                    )
                    raise bad_line(path, number, problem)
                yield time, request

    def _parse(self, line: dict[str, Any]) -> list[_Timed]:
        if "hash_ids" in line or "input_length" in line:
            return [hashed.from_mooncake(line, self._mooncake_block_size)]
        if "breakevenTrace" in line:
            self.header = hashed.read_header(line)
            return []
        if "promptTokens" in line:
            return [hashed.from_recording(line, self.header)]
        body = line.get("body", line.get("request", line))
        if isinstance(body, dict) and ("messages" in body or "prompt" in body):
            return list(self._log.read(line, body))
        if isinstance(body, dict) and "input" in body:
            self._counts["skipped"] += 1
            return []
        raise ConfigError(
            "it is no request: expected messages, prompt, a Batch line's body, or hash_ids"
        )
