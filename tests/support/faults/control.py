"""The control loop as a process that can be killed: `python -m ... FOLDER ENGINES ROUTERS`.

Like the operator it reads its spec and keeps its status outside itself, here in two files.
"""

import asyncio
import sys
from pathlib import Path

from breakeven_core.control import ControlLoop, Fleet, control_client
from breakeven_core.resources import CachingSpec, CachingStatus

MODEL_NAME = "m"


def write_atomically(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


class Files:
    def __init__(self, folder, engines, routers):
        self._mode, self._status = folder / "mode", folder / "status.json"
        self._engines, self._routers = engines, routers

    def stored(self):
        saved = self._status.exists()
        return CachingStatus.model_validate_json(self._status.read_text()) if saved else None

    def fleet(self):
        spec = CachingSpec(mode=self._mode.read_text(), window="5s", min_dwell="1s")
        return Fleet(MODEL_NAME, spec, self._engines, self._routers, "")

    async def report(self, report):
        write_atomically(self._status, report.caching.model_dump_json())


async def main(folder, engines, routers):
    files = Files(Path(folder), engines.split(","), routers.split(","))
    async with control_client() as client:
        await ControlLoop(files, client, files.stored()).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
