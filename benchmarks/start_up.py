"""How long `--help` takes, for the command and each subcommand.

python -m benchmarks.start_up
"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from breakeven_cli.main import COMMANDS

RUNS = 9


def seconds(command):
    started = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    for name in ("", *COMMANDS):
        command = [Path(sys.executable).with_name("breakeven"), *name.split(), "--help"]
        print(f"breakeven {name:9} {median(seconds(command) for _ in range(RUNS)):.2f} s")
