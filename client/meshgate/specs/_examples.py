"""A call signature from an example call."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ._adapters._common import layout_of, natural_order
from ._nodes import MAX_DEPTH, Signature, SpecError, Tensor, Tree
from ._settings import dtype_name, render


def signature_of_example(
    args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, result: Any
) -> Signature:
    if not isinstance(args, tuple | list | None):
        raise TypeError(f"args must be a tuple of arguments, not {type(args).__name__}")
    return Signature(
        tuple(_tree(f"args.{index}", value) for index, value in enumerate(args or ())),
        {name: _tree(f"kwargs.{name}", value) for name, value in (kwargs or {}).items()},
        None if result is None else _tree("result", result),
    )


def key_name(key: object) -> str:
    return key if type(key) is str else render(key) or type(key).__name__


def keyed_tree(type_name: str, children: Iterable[tuple[str, Tree | Tensor]]) -> Tree:
    """A plain dict is the same in any order of its keys; the fields of anything else are not."""
    pairs = list(children)
    if type_name == "dict":
        pairs.sort(key=lambda pair: natural_order(pair[0]))
    return Tree(type_name, tuple(name for name, _ in pairs), tuple(child for _, child in pairs))


def constant(value: object) -> Tree:
    return Tree("constant", (render(value) or type(value).__name__,))


def _tree(path: str, value: Any, depth: int = 0) -> Tree | Tensor:
    def keyed(type_name: str, items: Iterable[tuple[Any, Any]]) -> Tree:
        pairs = ((key_name(k), _tree(f"{path}.{k}", item, depth + 1)) for k, item in items)
        return keyed_tree(type_name, pairs)

    if depth >= MAX_DEPTH:
        raise SpecError(f"the call is nested deeper than {MAX_DEPTH} levels, the limit")
    if isinstance(value, Tensor | Tree):
        return value
    if isinstance(value, Mapping):
        ordered = isinstance(value, OrderedDict)
        return keyed(type(value).__name__ if ordered else "dict", value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return keyed("namedtuple", zip(value._fields, value, strict=True))
    if isinstance(value, tuple | list):
        children = (_tree(f"{path}.{i}", item, depth + 1) for i, item in enumerate(value))
        return Tree("list" if isinstance(value, list) else "tuple", (), tuple(children))
    if hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type):
        shape = tuple(size if type(size) is int else str(size) for size in value.shape)
        return Tensor("argument", shape, dtype_name(value.dtype), layout_of(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        return keyed(type(value).__name__, fields)
    if render(value) is None:
        raise SpecError(
            f"{path} is of type {type(value).__name__}: a call may hold tensors, plain values, "
            "tuples, lists, dicts, namedtuples and dataclasses"
        )
    return constant(value)
