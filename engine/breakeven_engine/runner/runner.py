"""Runs plans. On a GPU `launch` returns at once, and the next step is planned meanwhile."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from breakeven_engine.engine import StepResult
from breakeven_engine.kernels.inputs import Batch, BatchShape, Geometry, HostChunk, Memory
from breakeven_engine.messages import Sampling
from breakeven_engine.models.decoder import Decoder
from breakeven_engine.runner import hardware, staging
from breakeven_engine.runner.graphs import Graphs, graph_shapes
from breakeven_engine.runner.mover import PageMover
from breakeven_engine.runner.sampling import PendingLogprobs, sample
from breakeven_engine.runner.steering import Steering, steers
from breakeven_engine.runner.transfer import Moment, pinned, to_device, to_host
from breakeven_engine.sequence import Chunk, Plan, Sequence

# Prompts are scored this many tokens at a time, since logits are large.
_SCORED_AT_ONCE = 128


@dataclass(slots=True)
class _Step:
    tokens: Tensor | None
    logprobs: PendingLogprobs | None
    scores: dict[Sequence, list[PendingLogprobs]]
    previous_end: Moment
    start: Moment
    end: Moment

    def result(self) -> StepResult:
        self.end.wait()
        return StepResult(
            tokens=[] if self.tokens is None else self.tokens.tolist(),
            logprobs=self.logprobs.read() if self.logprobs else None,
            prompt_logprobs={
                sequence: [entry for part in parts for entry in part.read()]
                for sequence, parts in self.scores.items()
            },
            seconds=self.end.seconds_after(self.start),
            idle_seconds=self.start.seconds_after(self.previous_end),
        )


class Runner:
    def __init__(
        self,
        model: Decoder,
        geometry: Geometry,
        max_sequences: int,
        token_budget: int,
    ) -> None:
        self.device = model.weights.device
        self.geometry = geometry
        self.description = hardware.describe(self.device, model.weights.dtype)
        self.overlaps = self.device.type == "cuda"
        self._model = model
        self._max_sequences = max_sequences
        self._token_budget = token_budget
        self._programs = hardware.programs_at_once(self.device)
        self._graphs = Graphs()
        # The last step's tokens stay on the device, so the next step need not wait for them.
        self._samples = torch.zeros(max_sequences, dtype=torch.int32, device=self.device)
        self._sample_of: dict[Sequence, int] = {}
        self._steering = Steering(
            max_sequences, model.vocab_size, self.device, model.weights.kernels
        )
        self._last_end = Moment(self.device)
        self.mover: PageMover | None = None
        self.memory = Memory(geometry, 1, max_sequences, 1, self.device)

    @property
    def graphs(self) -> int:
        return len(self._graphs)

    def run_largest_step(self) -> None:
        """Takes as much working memory as any step can. It needs no pool."""
        shape = BatchShape(self._token_budget, min(self._max_sequences, self._token_budget), 1, 1)
        self._run_eagerly(self._padding(shape), shape)
        rows = max(self._max_sequences, _SCORED_AT_ONCE)
        logits = self._model.logits(self._blank_hidden(rows))
        rules = [Sampling(1, temperature=1, top_p=0.5)] * rows
        PendingLogprobs(logits, sample(logits, rules, range(rows), self._model.weights.kernels), 1)
        self._steering.run_largest_step(logits)

    def allocate(self, pages: int, max_model_len: int) -> None:
        row_pages = -(-max_model_len // self.geometry.block_size)
        self.memory = Memory(self.geometry, pages, self._max_sequences, row_pages, self.device)
        if self.device.type == "cuda":
            self.capture_graphs()

    def capture_graphs(self) -> None:
        """A decode's graph goes all the way to greedy tokens. Others end at the hidden states."""
        readings = self._programs // self.geometry.kv_heads + 1
        shapes = graph_shapes(self._max_sequences, self._token_budget, readings)
        self._graph_input = self._samples.new_zeros(max(map(staging.staged_size, shapes)))
        self._graph_hidden = self._blank_hidden(max(shape.tokens for shape in shapes))
        self._graph_logits = self._model.logits(self._blank_hidden(self._max_sequences))

        def run(shape: BatchShape) -> None:
            hidden = self._forward(self._graph_input, shape)
            if shape.prefills:
                self._graph_hidden[: shape.tokens] = hidden
            else:
                self._graph_logits[: shape.tokens] = logits = self._model.logits(hidden)
                self._samples[: shape.tokens] = logits.argmax(-1)

        self._graphs.capture(
            shapes, lambda shape: self._load_graph_input(self._padding(shape)), run
        )

    @torch.inference_mode()
    def launch(self, plan: Plan) -> _Step:
        tokens = len(plan.decodes) + sum(chunk.end - chunk.start for chunk in plan.prefills)
        shared = staging.shared_readings(plan, self.geometry, self._programs)
        needed = BatchShape(tokens, len(plan.decodes), len(plan.prefills), len(shared))
        graph = self._graphs.fitting(needed)
        if self.mover:
            self.mover.guard(plan)
        start = Moment(self.device)
        staged = staging.stage(
            plan, shared, graph or needed, self.geometry.block_size, self._sample_of
        )
        if (updates := staging.table_updates(plan, self.memory)) is not None:
            places, pages = to_device(updates, self.device)
            self.memory.tables[places] = pages
        if graph:
            self._load_graph_input(staged)
            self._graphs.replay(graph)
            hidden = self._graph_hidden
        else:
            hidden = self._run_eagerly(staged, needed)

        rows, scores = list(range(len(plan.decodes))), {}
        first = len(rows)
        for chunk in plan.prefills:
            if chunk.sequence.sampling.score_prompt and not chunk.sequence.output_tokens:
                scores[chunk.sequence] = self._score(chunk, hidden[first:])
            first += chunk.end - chunk.start
            rows += [first - 1] * chunk.samples
        chunks = [*plan.decodes, *(chunk for chunk in plan.prefills if chunk.samples)]
        self._sample_of = {chunk.sequence: index for index, chunk in enumerate(chunks)}
        sampled = logprobs = None
        if graph and not graph.prefills:
            sampled, logprobs = self._sample(chunks, self._graph_logits[: len(rows)], greedy=True)
        elif chunks:
            logits = self._model.logits(hidden[to_device(np.array(rows), self.device)])
            sampled, logprobs = self._sample(chunks, logits, greedy=False)
        previous_end, self._last_end = self._last_end, Moment(self.device)
        return _Step(sampled, logprobs, scores, previous_end, start, self._last_end)

    def _blank_hidden(self, rows: int) -> Tensor:
        dtype = self._model.weights.dtype
        return torch.zeros(rows, self._model.hidden_size, dtype=dtype, device=self.device)

    def _padding(self, shape: BatchShape) -> staging.Ints:
        return staging.stage(Plan([], [], {}), [], shape, self.geometry.block_size, {})

    def _load_graph_input(self, staged: staging.Ints) -> None:
        self._graph_input[: len(staged)].copy_(pinned(staged, self.device), non_blocking=True)

    def _run_eagerly(self, staged: staging.Ints, shape: BatchShape) -> Tensor:
        chunks = staging.host_chunks(staged, shape)
        return self._forward(to_device(staged, self.device), shape, chunks)

    def _forward(
        self, staged: Tensor, shape: BatchShape, chunks: list[HostChunk] | None = None
    ) -> Tensor:
        batch = Batch(self.memory, *staging.tables_in(staged, shape))
        batch.chunks = chunks
        ids = batch.token_ids
        if self.overlaps and shape.decodes:
            ids = torch.where(ids < 0, self._samples.index_select(0, (~ids).clamp_(min=0)), ids)
        return self._model.forward(ids, batch)

    def _sample(
        self, chunks: list[Chunk], logits: Tensor, *, greedy: bool
    ) -> tuple[Tensor, PendingLogprobs | None]:
        """With `greedy`, the samples already hold the likeliest tokens."""
        rules, tokens = [chunk.sequence.sampling for chunk in chunks], self._samples[: len(chunks)]
        steered = [index for index, chunk in enumerate(chunks) if steers(chunk.sequence)]
        if len(steered) < len(chunks) and (not greedy or any(rule.temperature for rule in rules)):
            positions = [chunk.end for chunk in chunks]
            tokens.copy_(sample(logits, rules, positions, self._model.weights.kernels))
        if steered:
            rows = to_device(np.array(steered), self.device)
            chosen = self._steering.sample([chunks[i] for i in steered], logits[rows].float())
            tokens[rows] = chosen.int()
        asked = [rule.logprobs for rule in rules if rule.logprobs is not None]
        return to_host(tokens), PendingLogprobs(logits, tokens, max(asked)) if asked else None

    def _score(self, chunk: Chunk, hidden: Tensor) -> list[PendingLogprobs]:
        """Each position scores the prompt's next token. A preempted request repeats none."""
        sequence, parts = chunk.sequence, []
        end = min(chunk.end, sequence.prompt_tokens - 1)
        for first in range(max(chunk.start, len(sequence.prompt_logprobs)), end, _SCORED_AT_ONCE):
            last = min(first + _SCORED_AT_ONCE, end)
            logits = self._model.logits(hidden[first - chunk.start : last - chunk.start])
            targets = to_device(
                np.array(sequence.tokens[first + 1 : last + 1], np.int64), self.device
            )
            parts.append(PendingLogprobs(logits, targets, sequence.sampling.logprobs or 0))
        return parts
