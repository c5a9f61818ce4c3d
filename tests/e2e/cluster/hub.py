"""A stand-in for the Hugging Face Hub, which the node cannot reach. It has one model."""

import contextlib
import hashlib

from aiohttp import web

from breakeven_core import serving

_COMMIT = "c0ffee00" * 5


class Hub(contextlib.AsyncExitStack):
    def __init__(self, address, name, folder, token=None):
        super().__init__()
        self._address, self._name, self._folder, self._token = address, name, folder, token
        self.downloads = []

    async def __aenter__(self):
        app = web.Application(middlewares=[self._guard])
        app.router.add_get("/api/models/{owner}/{model}", self._describe)
        app.router.add_get("/api/models/{owner}/{model}/revision/{revision}", self._describe)
        app.router.add_get("/api/models/{owner}/{model}/tree/{revision}", self._list)
        app.router.add_get("/{owner}/{model}/resolve/{revision}/{file}", self._send)
        listener = serving.listen(self._address, 0)
        self.url = f"http://{self._address}:{listener.getsockname()[1]}"
        await self.enter_async_context(serving.serving(app, listener, drain_seconds=0))
        return self

    @web.middleware
    async def _guard(self, request, handler):
        asked = "/".join(request.match_info.get(part, "") for part in ("owner", "model"))
        if asked != self._name or (self._token and not serving.bears(request, self._token)):
            return web.Response(status=404, headers={"X-Error-Code": "RepoNotFound"})
        return await handler(request)

    async def _describe(self, _):
        files = [{"rfilename": path.name} for path in self._folder.iterdir()]
        return web.json_response({"id": self._name, "sha": _COMMIT, "siblings": files})

    async def _list(self, _):
        files = [
            {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": _id_of(path)}
            for path in self._folder.iterdir()
        ]
        return web.json_response(files)

    async def _send(self, request):
        path = self._folder / request.match_info["file"]
        if request.method == "GET":
            self.downloads.append(path.name)
        headers = {"X-Repo-Commit": _COMMIT, "ETag": f'"{_id_of(path)}"'}
        return web.Response(body=path.read_bytes(), headers=headers)


def _id_of(path):
    data = path.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
