"""Two engines with small pools, two routers and a control loop, under load and under faults.

The first engine and the first router are never killed, so that their memory can be followed.
"""

import asyncio
import contextlib
import itertools
import re
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from random import Random

import aiohttp

from breakeven_core.protocol import CACHING_PATH, STATE_PATH
from tests.support.faults import control
from tests.support.faults.answers import ClearError, ask, difference
from tests.support.faults.pods import Pod
from tests.support.up import BREAKEVEN

FAULTS = ("kill engine", "kill worker", "freeze worker", "stop engine", "kill router", "kill loop")
HANG_SECONDS = 300
_POOL_TOKENS = 1024
_SCRIPTS = 200
_SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "maxLength": 8}, "sure": {"type": "boolean"}},
    "required": ["word", "sure"],
    "additionalProperties": False,
}
_EXTRAS = [
    *[{}] * 4,
    {"n": 3},
    {"presence_penalty": 1.5},
    {"stop": ["e", "ab"]},
    {"ignore_eos": True, "max_tokens": 150},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
]
_IDLE_GAUGES = r"^(breakeven_\w*(?:open_requests|queued_requests|indexed_blocks)\S*) (\S+)$"


@dataclass
class Figures:
    outcomes: Counter = field(default_factory=Counter)
    """Of every request: right, error, cancelled, lost with its router, wrong or hung."""
    faults: Counter = field(default_factory=Counter)
    wrong: list = field(default_factory=list)
    leaks: list = field(default_factory=list)
    tokens: Counter = field(default_factory=Counter)
    first_engine: dict = field(default_factory=dict)
    """Its state when the load ended."""
    memory: list = field(default_factory=list)
    """(seconds, MiB of the first engine's server, of its worker, and of the first router)."""


class FaultRun:
    def __init__(self, model, folder, seed, *, clients=6, think_seconds=0.1):
        self.figures = Figures()
        self._folder, self._seed = folder, seed
        self._clients, self._think_seconds = clients, think_seconds
        self._over = False
        named = [f"--model={model}", f"--served-model-name={control.MODEL_NAME}"]
        engine = [*BREAKEVEN, "engine", *named, "--threads=1", "--dtype=float32"]
        small = [f"--kv-cache-tokens={_POOL_TOKENS}", "--max-num-seqs=4"]
        small += ["--max-num-batched-tokens=192", "--host-cache-size=1Mi"]
        small += [f"--disk-cache-path={folder / 'disk'}", "--disk-cache-size=8Mi"]
        self._engines = [Pod(f"engine-{n}", engine + small, folder) for n in range(2)]
        uncached = ["--no-enable-prefix-caching", "--kv-cache-tokens=16384"]
        self._cold = Pod("cold", engine + uncached, folder)
        router = [*BREAKEVEN, "router", *named, *(f"--engine={e.url}" for e in self._engines)]
        self._routers = [Pod(f"router-{n}", router, folder) for n in range(2)]
        urls = [",".join(pod.url for pod in pods) for pods in (self._engines, self._routers)]
        loop = [sys.executable, "-m", control.__name__, str(folder), *urls]
        self._loop = Pod("loop", loop, folder, listens=False)
        self._pods = [*self._engines, self._cold, *self._routers, self._loop]

    async def run(self, faults=FAULTS, seconds=0, pause_seconds=2):
        """Goes through `faults` in random order, again and again until `seconds` have passed."""
        self._set_mode("Always")
        timeout = aiohttp.ClientTimeout(HANG_SECONDS)
        async with aiohttp.ClientSession(timeout=timeout) as self._session:
            async with asyncio.TaskGroup() as tasks:
                keepers = [tasks.create_task(p.keep_running(self._session)) for p in self._pods]
                await self._all_ready()
                side = [tasks.create_task(job) for job in (self._toggle(), self._follow_memory())]
                users = [tasks.create_task(self._converse(n)) for n in range(self._clients)]
                await self._inject(faults, seconds, pause_seconds)
                self._over = True
                await asyncio.gather(*users, *side)
                await self._find_leaks()
                for keeper in keepers:
                    keeper.cancel()
            return self.figures

    async def _inject(self, faults, seconds, pause_seconds):
        chance, deadline = Random(self._seed), time.monotonic() + seconds
        engine, router, loop = self._engines[1], self._routers[1], self._loop
        strikes = {
            "kill engine": (engine, lambda: engine.process.kill()),
            "kill worker": (engine, lambda: engine.worker.kill()),
            "freeze worker": (engine, lambda: engine.worker.suspend()),
            "stop engine": (engine, lambda: engine.process.terminate()),
            "kill router": (router, lambda: router.process.kill()),
            "kill loop": (loop, lambda: loop.process.kill()),
        }
        for rounds in itertools.count():
            for fault in chance.sample(faults, len(faults)):
                if rounds and time.monotonic() > deadline:
                    await self._all_ready()
                    return await asyncio.sleep(2)  # the last to come back must serve too
                pod, strike = strikes[fault]
                await asyncio.wait_for(pod.ready.wait(), 2 * HANG_SECONDS)
                await asyncio.sleep(chance.uniform(0.5, 1.5) * pause_seconds)
                pod.strike(strike)
                self.figures.faults[fault] += 1

    async def _toggle(self):
        """Through the spec, or at an engine behind the control loop's back."""
        chance = Random(f"toggles {self._seed}")
        while not self._over:
            await asyncio.sleep(chance.uniform(0.5, 4))
            if chance.random() < 0.6:
                self._set_mode(mode := chance.choice(["Always", "Always", "Auto", "Never"]))
                self.figures.faults[f"mode {mode}"] += 1
                continue
            url = chance.choice(self._engines).url + CACHING_PATH
            with contextlib.suppress(aiohttp.ClientError):
                async with self._session.put(url, json={"enabled": False}) as reply:
                    self.figures.faults["switch off"] += reply.ok

    async def _converse(self, client):
        chance = Random(f"client {client} {self._seed}")
        while not self._over:
            script = Random(chance.randrange(_SCRIPTS))
            persona = script.randrange(6)
            system = f"You are agent {persona}, and your code word is w{persona}. " * (persona + 2)
            messages = [{"role": "system", "content": system}]
            base = {"temperature": 0, "logprobs": True, "cache_salt": script.choice(["", "a"])}
            for _ in range(script.randint(1, 4)):
                question = f"Is it {script.random()}?" + " Say." * script.randrange(8)
                messages.append({"role": "user", "content": question})
                body = {**base, "messages": messages, "max_tokens": script.randint(1, 40)}
                body |= script.choice(_EXTRAS) | {"stream": chance.random() < 0.6}
                body["stream_options"] = {"include_usage": True}
                await asyncio.sleep(chance.expovariate(1 / self._think_seconds))
                text = await self._request(body, chance)
                messages.append({"role": "assistant", "content": text.replace("\ufffd", "")[:30]})

    async def _request(self, body, chance):
        router = chance.choice([pod for pod in self._routers if pod.ready.is_set()])
        patience = chance.uniform(0, 0.08) if chance.random() < 0.15 else None
        outcome, text, starts = "right", "", router.starts
        try:
            answer = await asyncio.wait_for(ask(self._session, router.url, body), patience)
        except TimeoutError:
            outcome = "cancelled" if patience else "hung"
        except ClearError:
            outcome = "error"
        except aiohttp.ClientError as error:
            outcome = "lost with its router"
            if router.ready.is_set() and router.starts == starts:
                outcome = self._wrong(f"a live router gave {error!r}", body)
        else:
            cold = await ask(self._session, self._cold.url, body)
            if problem := difference(answer, cold, body):
                outcome = self._wrong(problem, body)
            else:
                self.figures.tokens["prompt"] += answer.usage["prompt_tokens"]
                self.figures.tokens.update(answer.usage["prompt_tokens_details"])
            text = answer.choices[0].text
        self.figures.outcomes[outcome] += 1
        return text

    def _wrong(self, problem, body):
        self.figures.wrong.append(f"{problem}, for {body}")
        return "wrong"

    async def _follow_memory(self):
        engine, started = self._engines[0], time.monotonic()
        processes = engine.process, engine.worker, self._routers[0].process
        while not self._over:
            sizes = [round(process.memory_info().rss / 2**20, 1) for process in processes]
            self.figures.memory.append((round(time.monotonic() - started), *sizes))
            await asyncio.sleep(2)

    async def _find_leaks(self):
        """With caching off and no request open, nothing may be held anywhere."""
        self.figures.first_engine = await self._state(self._engines[0])
        self._set_mode("Never")
        deadline = time.monotonic() + 60
        while (leaks := await self._held()) and time.monotonic() < deadline:
            await asyncio.sleep(0.25)
        for engine in self._engines:  # it would wait for ever if one block or slot were missing
            body = {"prompt": [1] * (_POOL_TOKENS - 1), "max_tokens": 1}
            async with self._session.post(f"{engine.url}/v1/completions", json=body) as reply:
                leaks += [f"{engine.name} cannot fill its pool"] * (not reply.ok)
        for pod in self._pods:
            leaks += [f"{pod.name} left process {each.pid}" for each in pod.orphans()]
            leaks += [f"{pod.name} logged a traceback"] * ("Traceback" in pod.log.read_text())
        spared = self._engines[0], self._routers[0], self._cold
        leaks += [f"{pod.name} died unprovoked" for pod in spared if pod.starts > 1]
        self.figures.leaks = leaks

    async def _held(self):
        held = {}
        for pod in (*self._engines, *self._routers):
            async with self._session.get(f"{pod.url}/metrics") as reply:
                gauges = re.findall(_IDLE_GAUGES, await reply.text(), re.MULTILINE)
            assert gauges
            held |= {f"{pod.name} {name}": float(value) for name, value in gauges}
        for engine in self._engines:
            state = await self._state(engine)
            counts = {**state["load"], "caching": state["caching"]}
            held |= {f"{engine.name} {name}": value for name, value in counts.items()}
        return [f"{name} is {value}" for name, value in held.items() if value]

    async def _state(self, engine):
        async with self._session.get(engine.url + STATE_PATH) as reply:
            return await reply.json()

    async def _all_ready(self):
        async with asyncio.timeout(3 * HANG_SECONDS):
            for pod in self._pods:
                await pod.ready.wait()

    def _set_mode(self, mode):
        control.write_atomically(self._folder / "mode", mode)
