"""Runs an engine in the test's own process, and checks its replies against transformers."""

import functools
import itertools
import random
import time
from dataclasses import dataclass, field

import torch
import transformers

from breakeven_core.hashing import as_tokens
from breakeven_engine.loading import load_engine
from breakeven_engine.messages import Launch, Sampling, Submit

TOLERANCE = 2e-3


def tokens(count, seed=0):
    return random.Random(seed).choices(range(256), k=count)


@dataclass
class Reply:
    id: int
    prompt: list
    outputs: list = field(default_factory=list)

    @property
    def tokens(self):
        return [output.token for output in self.outputs]

    @property
    def cached_tokens(self):
        return self.outputs[0].cached_tokens


@functools.cache
def oracle(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()


class Driver:
    def __init__(self, model, *, kernels=None, overlap=False, pins=None, **settings):
        self.model = str(model)
        defaults = {"dtype": "float32", "kv_cache_tokens": 8192, "max_num_seqs": 16}
        launch = Launch(self.model, None, True, 1, defaults | settings, pins and str(pins))
        self.engine, _ = load_engine(launch, kernels)
        self.engine.runner.overlaps |= overlap
        self._ids = itertools.count()
        self._replies = {}
        self.groupings = []
        """For each step, the (members, tokens) of the prefixes that its decodes read once."""
        launch_step = self.engine.runner.launch

        def watched(plan):
            self.groupings.append(sorted((len(g.members), g.tokens) for g in plan.shared))
            return launch_step(plan)

        self.engine.runner.launch = watched

    def submit(self, prompt, max_tokens=8, salt="", resume_points=(), grammar="", **sampling):
        reply = Reply(next(self._ids), prompt)
        rules = Sampling(max_tokens, **{"logprobs": 3, **sampling})
        self.engine.submit(
            Submit(reply.id, as_tokens(prompt).tobytes(), rules, salt, resume_points, grammar)
        )
        self._replies[reply.id] = reply
        return reply

    def run(self, steps=100_000):
        """Steps until idle. Returns how many steps that took."""
        for step in range(steps):
            if not self.engine.busy:
                return step
            for output in self.engine.step():
                self._replies[output.id].outputs.append(output)
            if self.engine.waits_for_tiers:
                time.sleep(0.001)
        return steps

    def generate(self, *args, **kwargs):
        reply = self.submit(*args, **kwargs)
        self.run()
        return reply

    def checked(self, *args, **kwargs):
        return self.check(self.generate(*args, **kwargs))

    @torch.no_grad()
    def logits(self, prompt, output=()):
        return oracle(self.model)(torch.tensor([[*prompt, *output]]), use_cache=False).logits[0]

    def expected(self, prompt, output=()):
        """transformers' logprobs after each token."""
        return self.logits(prompt, output).log_softmax(-1)

    def check(self, reply):
        """Every token is transformers' greedy choice, with its logprob and top alternatives."""
        assert reply.outputs[-1].finish_reason
        expected = self.expected(reply.prompt, reply.tokens[:-1])[len(reply.prompt) - 1 :]
        for output, logprobs in zip(reply.outputs, expected, strict=True):
            assert logprobs.max() - logprobs[output.token] < 1e-4
            for token, logprob in [(output.token, output.logprobs.chosen), *output.logprobs.top]:
                assert abs(logprob - logprobs[token]) < TOLERANCE
        return reply
