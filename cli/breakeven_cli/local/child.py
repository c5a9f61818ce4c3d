"""Runs the command in its arguments, tied to the life of its parent.

The parent holds the other end of standard input, which closes however the parent ends. It has also
made this process the leader of a group, which everything that the command starts is in too.
"""

import os
import signal
import sys

if __name__ == "__main__":
    if os.getpgrp() == os.getpid() and not os.fork():
        os.closerange(1, 3)  # the parent reads these to their end
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)
    os.execv(sys.argv[1], sys.argv[1:])
