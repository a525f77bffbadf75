"""Process-wide settings, which the command may change and a library may not."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    # Tasks make many short-lived objects and few cycles, so the default collects far too often.
    gc.set_threshold(50_000, 20, 20)
    # A flush takes the GIL some forty times, and at 5 ms a wait it would fall behind a busy event loop.
    sys.setswitchinterval(0.001)
    # Arrow's own allocator holds on to some 60 MB more.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # pyarrow imports NumPy, whose idle threads would otherwise spin for a tenth of a second each.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    if sys.platform == "linux":
        import ctypes

        # Left alone, glibc moves a flush's large buffers onto the heap, which then fragments and grows.
        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_MMAP_THRESHOLD, 256 << 10)
            mallopt(_M_TRIM_THRESHOLD, 4 << 20)


@contextmanager
def lasting_objects() -> Iterator[None]:
    """For imports: what they make is never garbage, so no collection has to look through it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_structlog() -> None:
    """Import structlog without rich, which takes three times as long and only colours logs on a console."""
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        try:
            import structlog  # noqa: F401
        finally:
            del sys.modules["rich"]
