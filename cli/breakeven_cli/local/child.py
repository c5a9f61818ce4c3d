"""The `breakeven` command, tied to the life of its parent.

The parent holds the other end of standard input, which closes however the parent ends.
"""

import os
import signal
import threading

from breakeven_cli.main import main


def _die_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)  # the parent made this process the leader of its own group


if __name__ == "__main__":
    if os.getpgrp() == os.getpid():
        threading.Thread(target=_die_with_parent, daemon=True).start()
    main()
