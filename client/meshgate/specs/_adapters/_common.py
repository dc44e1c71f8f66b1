"""What the adapters share while they walk one model."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .._nodes import Module, check_extent
from .._settings import SettingsReader


def checksum(chunks: Iterable[Any]) -> str:
    """Of a tensor's elements in row-major order, so that a file and a live model agree."""
    state = hashlib.sha256()
    for chunk in chunks:
        state.update(chunk)
    return state.hexdigest()[:32]


def natural_order(name: str) -> tuple[str, str]:
    """A sort key that puts layer 2 before layer 10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), name), name


class Walk:
    """Keeps track of ties, cycles and limits."""

    def __init__(self, *, weights: bool) -> None:
        self.settings = SettingsReader()
        self._weights = weights
        # The objects are held so that their ids stay their own.
        self._tensors: dict[int, tuple[object, str, str | None]] = {}
        self._open: dict[int, str] = {}
        self._entries = 0

    def identify(
        self, path: str, tensor: object, take_checksum: Callable[[], str]
    ) -> tuple[str | None, str | None]:
        """A tensor's `tied_to` and `checksum`."""
        self._entries += 1
        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = (tensor, path, take_checksum() if self._weights else None)
        _, first, taken = self._tensors[id(tensor)]
        return (None if first == path else first), taken

    def back_reference(self, module: object) -> Module | None:
        """What stands for a module that is met again inside itself."""
        if id(module) in self._open:
            return Module("(ancestor)")
        return None

    @contextmanager
    def inside(self, path: str, module: object) -> Iterator[None]:
        self._entries += 1
        check_extent(self._entries, path)
        self._open[id(module)] = path
        yield
        del self._open[id(module)]
