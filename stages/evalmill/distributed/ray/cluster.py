"""Joining a Ray cluster, or starting a private one on this machine."""

import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import anyio

from evalmill._util.threads import OwnThread
from evalmill.errors import UsageError

_CONNECT_S = 10
_STORE_BYTES = 256 << 20

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0"}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on loopback, on every system.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # An agent sees the GPUs that it would see without Ray.
    "RAY_worker_niceness": "0",  # And it has the priority that it would have.
    # Other users of this machine can reach its loopback ports too. Ray keeps a process to its first token.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


def address_in(option: bool | str) -> str | None:
    """None for this machine."""
    if not find_spec("ray"):
        raise UsageError("--ray needs Ray: pip install 'evalmill[ray]'")
    if not isinstance(option, str) or option.strip() in ("", "local"):
        return None
    address = option.strip()
    if address != "auto":
        _host_and_port(address)
    return address


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UsageError(
        f"--ray cannot be {address!r}. On a machine of the cluster, give its head's HOST:PORT, or `auto`. "
        "For this machine's cores, put --ray after the cases, with no value."
    )


def is_joined() -> bool:
    """Whether the calling program has a cluster already, which is then used and left running."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@asynccontextmanager
async def joined(address: str | None) -> AsyncIterator[Any]:
    """The `ray` module, connected."""
    if is_joined():
        yield sys.modules["ray"]
        return
    # Ray's processes die with the thread that started them, so this one lasts as long as they should.
    thread, stack = OwnThread(), ExitStack()
    on_main = threading.current_thread() is threading.main_thread()
    on_terminate = signal.getsignal(signal.SIGTERM) if on_main else None
    try:
        ray = await thread.run(lambda: _join(address, stack), if_abandoned=stack.close)
        if on_terminate is not None:
            signal.signal(signal.SIGTERM, on_terminate)  # Ray's handler takes it for a crash.
        yield ray
    finally:
        with anyio.CancelScope(shield=True):
            await thread.run(stack.close)
        thread.close()


def _join(address: str | None, stack: ExitStack) -> Any:
    ray: Any = import_module("ray")
    for name, value in (_QUIET if address else _QUIET | _PRIVATE).items():
        stack.callback(_set_variable, name, os.environ.get(name))
        _set_variable(name, value)
    options = {"address": address} if address else _private_cluster(stack)
    try:
        if address and address != "auto":  # Ray would go on trying for many minutes.
            socket.create_connection(_host_and_port(address), _CONNECT_S).close()
        stack.callback(ray.shutdown)
        with (
            # Ray would record the command line, which may hold a key.
            patch("ray._private.utils.get_entrypoint_name", return_value="evalmill"),
            # Even with the dashboard and usage reporting off, this process asks clouds' metadata addresses.
            patch("ray._private.node.Node.start_api_server"),
            patch("ray._private.node.Node.start_monitor"),  # The autoscaler, which has nothing to scale.
            patch("ray._private.node.Node.start_log_monitor"),  # Workers send on what is printed themselves.
            # Under `uv run`, Ray would copy the whole working folder, keys and all.
            patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
            nullcontext() if address else patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        ):
            ray.init(**options, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        raise UsageError(f"Cannot {f'join Ray at {address}' if address else 'start Ray'}: {error}") from error
    return ray


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _private_cluster(stack: ExitStack) -> dict[str, Any]:
    # Ray puts sockets in it, whose paths may have only about 100 characters.
    parent = "/tmp" if os.name == "posix" and len(tempfile.gettempdir()) > 24 else None
    folder = tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True)
    return {
        "address": "local",
        "include_dashboard": False,
        "object_store_memory": _STORE_BYTES,
        "_temp_dir": stack.enter_context(folder),
    }
