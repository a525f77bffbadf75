"""Users' code: finding it by name, and calling it with the arguments it names."""

import asyncio
import contextvars
import functools
import importlib
import inspect
import math
import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from itertools import takewhile
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any

import anyio

from evalmill.errors import Trouble, UsageError, did_you_mean

_STUCK_AFTER_S = 2.0


class Hook:
    """A plain callable, sync or async, that gets the arguments it names, as pytest fixtures do.

    Its first parameter may have any name, and then gets the first of the `offered` arguments.
    """

    def __init__(self, function: Callable[..., Any], offered: Collection[str], what: str) -> None:
        if not callable(function):
            raise UsageError(
                f"The {what} {function!r} is not callable. Name a function or a callable object."
            )
        self.function = function
        self.is_async = is_async(function)
        self.wants: dict[str, str] = {}
        self._positional: list[str] = []
        for place, parameter in enumerate(inspect.signature(function).parameters.values()):
            if parameter.kind is parameter.VAR_KEYWORD:
                self.wants |= {name: name for name in offered if not self.takes(name)}
            elif parameter.name in offered:
                self._want(parameter, parameter.name)
            elif place == 0 and offered:
                self._want(parameter, next(iter(offered)))
            elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
                raise UsageError(
                    f"The {what} {name_of(function)} asks for {parameter.name!r}, which evalmill does not "
                    f"pass. {did_you_mean(parameter.name, offered)}"
                )

    def _want(self, parameter: inspect.Parameter, name: str) -> None:
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            self._positional.append(name)
        else:
            self.wants[parameter.name] = name

    def takes(self, name: str) -> bool:
        return name in self._positional or name in self.wants.values()

    def call_here(self, **offered: Any) -> Any:
        """Call it on this thread, and return whatever it returns, awaitable or not."""
        named = {parameter: offered[name] for parameter, name in self.wants.items()}
        return self.function(*[offered[name] for name in self._positional], **named)

    async def __call__(self, **offered: Any) -> Any:
        """Call it; if it is sync, in a thread that a timeout or a stop leaves behind."""
        if self.is_async:
            return await self.call_here(**offered)
        return await in_thread(functools.partial(self.call_here, **offered))


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


async def in_thread(call: Callable[[], Any], thread: "OwnThread | None" = None) -> Any:
    """The value of a sync call, awaited if it proves to be awaitable."""
    if thread:
        value = await thread.run(call)
    else:  # The stage's concurrency is the only cap.
        limiter = anyio.CapacityLimiter(math.inf)
        value = await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)
    return await value if inspect.isawaitable(value) else value


class OwnThread:
    """Runs calls in order on one thread, as a SQLite connection needs. One that is stuck is left behind."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Callable[[], Any] | None] | None = None
        self._abandoned: Future[Any] | None = None

    async def run(self, call: Callable[[], Any], if_abandoned: Callable[[], Any] | None = None) -> Any:
        if abandoned := self._abandoned:
            with anyio.move_on_after(_STUCK_AFTER_S):
                await asyncio.wrap_future(abandoned)
            if self._abandoned is abandoned and not abandoned.done():
                self.close()
            self._abandoned = None
        if self._queue is None:
            self._queue = SimpleQueue()
            threading.Thread(target=self._serve, args=[self._queue], daemon=True).start()
        queue, outcome = self._queue, Future[tuple[Any, BaseException | None]]()
        queue.put(functools.partial(contextvars.copy_context().run, self._settle, outcome, call))
        try:
            value, error = await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            if if_abandoned:
                queue.put(if_abandoned)
            if queue is self._queue and not outcome.cancel():
                self._abandoned = outcome
            raise
        if error:
            raise error
        return value

    def close(self) -> None:
        if self._queue:
            self._queue.put(None)
        self._queue = None

    @staticmethod
    def _serve(queue: "SimpleQueue[Callable[[], Any] | None]") -> None:
        while call := queue.get():
            call()

    @staticmethod
    def _settle(outcome: "Future[tuple[Any, BaseException | None]]", call: Callable[[], Any]) -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result((call(), None))
            except BaseException as error:  # As a value, since a future cannot carry every exception.
                outcome.set_result((None, error))


project_folders: dict[Path, None] = {}
"""Where users' modules were found, which `resume` needs to find them again."""

_preferred: set[str] = set()


def search_first(folder: Path) -> None:
    """Make the modules in this folder importable, ahead of those in the working folder."""
    _preferred.add(str(folder))
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def note_folder_of(module: ModuleType) -> None:
    if (file := getattr(module, "__file__", None)) and "-packages" not in file:
        depth = module.__name__.count(".") + (Path(file).stem == "__init__")
        project_folders[Path(file).resolve().parents[depth]] = None


def resolve(spec: str, what: str) -> Any:
    """The object that `module:attribute` or `path/to/file.py:attribute` names."""
    module_name, _, attribute = spec.rpartition(":")
    if not module_name or not attribute:
        raise UsageError(f"Cannot find the {what} {spec!r}. Name it as module:attribute.")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(sum(1 for _ in takewhile(_preferred.__contains__, sys.path)), str(Path.cwd()))
    if module_name.endswith(".py"):
        search_first(Path(module_name).resolve().parent)
        module_name = Path(module_name).stem
    try:
        found = importlib.import_module(module_name)
    except Exception as error:
        raise UsageError(
            f"Cannot import {module_name!r} for the {what} {spec!r}: {describe(error)}. "
            "Modules are looked for in the working folder, beside the config file and among installed packages."
        ) from error
    note_folder_of(found)
    for name in attribute.split("."):
        if not hasattr(found, name):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise UsageError(f"The {what} {spec!r} does not exist. {did_you_mean(name, public)}")
        found = getattr(found, name)
    return found


def describe(error: BaseException) -> str:
    """An exception on one line, with the place that raised it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text, frame = f"{type(error).__name__}: {error}", error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    file = Path(frame.tb_frame.f_code.co_filename).name if frame else "<unknown>"
    return text if frame is None or file.startswith("<") else f"{text} ({file}, line {frame.tb_lineno})"


def trouble_behind(error: BaseException) -> Trouble | UsageError | None:
    """The exception of ours that led to this one: frameworks wrap ours in theirs."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, Trouble | UsageError):
            return cause
        cause = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause.__cause__
    return None


def is_stray(error: BaseException) -> bool:
    """Whether this is a cancellation that users' code let escape, rather than one aimed at this task."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and not (task and task.cancelling())


def definition_of(code: Any) -> Any:
    """The function or class whose source says what this callable does."""
    while isinstance(code, functools.partial):
        code = code.func
    code = inspect.unwrap(code)
    return code if inspect.isroutine(code) or inspect.isclass(code) else type(code)


def name_of(code: Any) -> str:
    definition = definition_of(code)
    return f"{module_name_of(definition)}:{definition.__qualname__}"


def module_name_of(definition: Any) -> str:
    return getattr(definition, "__module__", None) or "builtins"
