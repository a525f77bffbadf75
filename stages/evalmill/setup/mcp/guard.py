"""Runs an MCP server, and ends its whole process group once evalmill or the server itself is gone.

It is a script, started as the group's leader: `guard.py EVALMILL_PID COMMAND...`. Nothing inside evalmill
could do this after a `kill -9`.
"""

import os
import signal
import subprocess
import sys
from contextlib import suppress

_LOOK_EVERY_S = 0.1
_GRACE_S = 1.0


def main(parent: int, command: list[str]) -> None:
    asked_to_stop: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: asked_to_stop.append(number))
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(str(error))
    os.close(0)  # Or else neither end would see the other close its pipe.
    os.close(1)
    while server.poll() is None and os.getppid() == parent and not asked_to_stop:
        with suppress(subprocess.TimeoutExpired):
            server.wait(_LOOK_EVERY_S)
    os.killpg(os.getpid(), signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_S)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
