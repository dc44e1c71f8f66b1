"""What the adapters share while they walk one model."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._nodes import LAYOUTS, Layout, Module, ModuleKind, Node, SpecError, check_extent, join
from .._settings import SettingsReader, is_a

Above = frozenset[object]
"""The configurations that a module's ancestors have already recorded."""

_SPARSE_CLASSES: dict[str, Layout] = {
    "CSRTensor": "csr",  # MindSpore
    "COOTensor": "coo",
    "BCSR": "csr",  # JAX
    "BCOO": "coo",
    "CSR": "csr",
    "CSC": "csc",
    "COO": "coo",
}


def checksum(chunks: Iterable[Any]) -> str:
    """Of a tensor's elements in row-major order, so that a file and a live model agree."""
    state = hashlib.sha256()
    for chunk in chunks:
        state.update(chunk)
    return state.hexdigest()[:32]


def no_values(path: str) -> SpecError:
    return SpecError(f"weights=True needs values, and {path} has none yet")


def natural_order(name: str) -> tuple[str, str]:
    """A sort key that puts layer 2 before layer 10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), name), name


def sparse_layout(cls: type) -> Layout | None:
    """The layout that all instances of a class have, if it is a sparse one."""
    for base in cls.__mro__:
        if base.__module__.startswith(("mindspore", "jax")) and base.__name__ in _SPARSE_CLASSES:
            return _SPARSE_CLASSES[base.__name__]
    return None


def layout_of(tensor: Any) -> Layout:
    if is_a(tensor, "torch", "Tensor"):
        name = str(tensor.layout).removeprefix("torch.sparse_")
        return next((layout for layout in LAYOUTS if layout == name), "dense")
    if is_a(tensor, "paddle", "Tensor"):
        return "csr" if tensor.is_sparse_csr() else "coo" if tensor.is_sparse_coo() else "dense"
    return sparse_layout(type(tensor)) or "dense"


def kind_of(module: object, kinds: Mapping[type, ModuleKind]) -> ModuleKind:
    for cls, kind in kinds.items():
        if isinstance(module, cls):
            return kind
    return "module"


class Walk:
    """Keeps track of ties, cycles and limits. An adapter supplies `node`."""

    def __init__(self, *, weights: bool) -> None:
        self.weights = weights
        self.settings = SettingsReader()
        # The objects are held so that their ids stay their own.
        self._tensors: dict[int, tuple[object, str, str | None]] = {}
        self._ancestors: set[int] = set()
        self._entries = 0

    def node(self, path: str, member: Any, above: Above) -> Node:
        raise NotImplementedError

    def root(self, model: object) -> Module:
        root = self.node("", model, frozenset())
        assert isinstance(root, Module)
        return root

    def module(
        self,
        path: str,
        module: object,
        above: Above,
        *,
        values: Mapping[str, Any],
        members: Mapping[Any, Any],
        kind: ModuleKind = "module",
        type_name: str | None = None,
    ) -> Module:
        """A module with the settings among `values`, and a child for each of `members`."""
        if id(module) in self._ancestors:
            return Module("(ancestor)")
        self._ancestors.add(id(module))
        settings, above = self.settings.read(values, above)
        children: dict[str, Node] = {}
        for key, member in members.items():
            if member is None:
                continue
            name = str(key).replace(".", "/") or '""'
            self._entries += 1
            check_extent(self._entries, inner := join(path, name))
            if name in children:
                raise SpecError(f"two entries are named {inner!r}")
            children[name] = self.node(inner, member, above)
        self._ancestors.remove(id(module))
        return Module(type_name or type(module).__name__, settings, children, kind)

    def identify(
        self, path: str, tensor: object, take_checksum: Callable[[], str]
    ) -> tuple[str | None, str | None]:
        """A tensor's `tied_to` and `checksum`."""
        if id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = (tensor, path, take_checksum() if self.weights else None)
        _, first, taken = self._tensors[id(tensor)]
        return (None if first == path else first), taken
