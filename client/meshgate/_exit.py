"""Tells finishing from failing, also for a process that ends without calling `leave`."""

from __future__ import annotations

import atexit
import functools
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from meshgate import _limits as limits
from meshgate.v1 import coordinator_pb2 as pb

_last_exit: SystemExit | None = None


def failure_of(error: BaseException | None) -> pb.Failure | None:
    if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
        return None
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return pb.Failure(exit_code=error.code % 256)
    text = "".join(traceback.format_exception_only(error)).strip()[: limits.FAILURE_TEXT]
    return pb.Failure(detail=text.encode(errors="replace").decode())


@functools.cache
def at_exit(leave_all: Callable[[pb.Failure | None], None]) -> None:
    """Python does not show exit handlers the exit code, so `sys.exit` is made to note it."""
    real_exit = sys.exit

    @functools.wraps(real_exit)
    def noting_exit(code: str | int | None = None, /) -> NoReturn:
        global _last_exit
        if threading.current_thread() is threading.main_thread():
            _last_exit = SystemExit(code)
        real_exit(code)

    sys.exit = noting_exit
    atexit.register(lambda: leave_all(failure_of(_last_exit or getattr(sys, "last_value", None))))
