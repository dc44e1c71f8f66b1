"""The collective libraries that make real IDs, through ctypes."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
from pathlib import Path

from meshgate._errors import IdLibraryError
from meshgate._unique_id import ID_BYTES


class IdLibrary:
    def __init__(self, kind: str, path: str) -> None:
        self.kind = kind
        try:
            self._library = ctypes.CDLL(path)
        except OSError as error:
            raise IdLibraryError(
                f"cannot load {kind} ({error}); install it, or give its path as {kind}_library "
                f"or MESHGATE_{kind.upper()}_LIBRARY"
            ) from None
        code = ctypes.c_int()
        self._call("GetVersion", ctypes.byref(code))
        self.version = f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"

    def mint(self) -> bytes:
        """The ID is the address of a listener that this leaves in the calling process."""
        # With this set, every ID is the same and nothing listens.
        os.environ.pop(f"{self.kind.upper()}_COMM_ID", None)
        id = (ctypes.c_ubyte * ID_BYTES[self.kind])()
        self._call("GetUniqueId", ctypes.byref(id))
        return bytes(id)

    def _call(self, name: str, argument: object) -> None:
        if status := getattr(self._library, self.kind + name)(argument):
            raise IdLibraryError(f"{self.kind}{name} failed with status {status}")


@functools.cache
def load_library(kind: str, path: str | None = None) -> IdLibrary:
    """From `path`, else from NVIDIA's wheel, else by the system's loader. Raises IdLibraryError."""
    if path is None and kind == "nccl" and (nvidia := importlib.util.find_spec("nvidia")):
        wheels = (
            Path(root, "nccl/lib/libnccl.so.2") for root in nvidia.submodule_search_locations or ()
        )
        path = next((str(wheel) for wheel in wheels if wheel.exists()), None)
    return IdLibrary(kind, path or {"nccl": "libnccl.so.2", "flagcx": "libflagcx.so"}[kind])
