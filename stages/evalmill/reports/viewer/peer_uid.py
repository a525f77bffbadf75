"""Loopback is open to every user of a machine, and a run's folder may not be."""

import os
from pathlib import Path

_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))


def is_another_users(client_port: int, server_port: int) -> bool:
    """Whether Linux lists this connection as opened by someone else. Root can read the runs anyway."""
    ends = (f"{client_port:04X}", f"{server_port:04X}")
    for table in filter(Path.exists, _SOCKET_TABLES):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, _, _, _, _, user, *_ = line.split()
            if (local[-4:], remote[-4:]) == ends and int(user) not in (0, os.geteuid()):
                return True
    return False
