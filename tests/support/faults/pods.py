"""Processes that are kept running as a kubelet would keep them."""

import asyncio
import contextlib
import socket
import subprocess

import aiohttp
import psutil

from tests.support.up import alive


class Pod:
    def __init__(self, name, command, folder, *, listens=True):
        self.name, self.log = name, folder / f"{name}.log"
        self.ready = asyncio.Event()
        self.starts = 0
        self.url = self.process = None
        self._command, self._family = command, []
        if listens:
            # Bound but not listening, it keeps the port from others while the pod is down.
            self._reserved = socket.socket()
            self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._reserved.bind(("127.0.0.1", 0))
            port = self._reserved.getsockname()[1]
            self.url, self._command = f"http://127.0.0.1:{port}", [*command, f"--port={port}"]

    async def keep_running(self, session):
        """Starts it again when it has ended, or has failed its liveness probe."""
        try:
            while True:
                with self.log.open("a") as log:
                    self.process = psutil.Popen(self._command, stdout=log, stderr=subprocess.STDOUT)
                self.starts += 1
                await self._watch(session)
        finally:
            self._family += self.process.children() if self.process.poll() is None else []
            for process in alive([self.process, *self._family]):
                process.kill()
            self.process.wait()
            if self.url:
                self._reserved.close()

    @property
    def worker(self):
        return next(c for c in self.process.children() if "breakeven_engine.worker" in c.cmdline())

    def orphans(self):
        """Children of its earlier processes that are still there."""
        return [child for child in alive(self._family) if child.ppid() != self.process.pid]

    def strike(self, fault):
        self._family += self.process.children()
        self.ready.clear()
        fault()

    async def _watch(self, session):
        was_ready = False
        while self.process.poll() is None:
            if not was_ready and (not self.url or await self._probe(session, "/readyz") == 200):
                was_ready = True
                self.ready.set()
            if was_ready and self.url and await self._probe(session, "/healthz") == 503:
                self.process.kill()
            await asyncio.sleep(0.5)
        self.ready.clear()
        assert was_ready, f"{self.name} did not start:\n{self.log.read_text()[-2000:]}"

    async def _probe(self, session, path):
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with session.get(self.url + path) as reply:
                return reply.status
