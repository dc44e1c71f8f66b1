"""`ModelSpec`, the description of one model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from . import _format
from ._canonical import Canonicalizer
from ._nodes import Module, Signature, SparseRule, SpecError, require

T = TypeVar("T")


@dataclass(frozen=True, eq=False, repr=False)
class ModelSpec:
    """A model's structure. Immutable: a `Mutator` makes changed copies.

    `source` names the adapter that made it ("torch"), or is "checkpoint" for a spec that knows
    only a file's tensors and configuration.
    """

    root: Module
    source: str = "custom"
    signature: Signature | None = None
    sparse_rules: Mapping[str, tuple[SparseRule, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(type(self.source) is str, "the source must be text")
        canonical = Canonicalizer()
        object.__setattr__(self, "root", canonical.root(self.root))
        if call := self.signature:
            for node in (*call.args, *call.kwargs.values(), call.result):
                if node is not None:
                    canonical.check_call(node, "call")
        for operator, rules in self.sparse_rules.items():
            require(
                type(operator) is str and all(type(rule) is SparseRule for rule in rules),
                "sparse rules must map an operator's name to SparseRule objects",
            )
        # Rules are looked up by their inputs, so only the order of rivals for the same matters.
        ordered = {
            operator: tuple(sorted(rules, key=lambda rule: rule.inputs))
            for operator, rules in sorted(self.sparse_rules.items())
            if rules
        }
        object.__setattr__(self, "sparse_rules", ordered)

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the canonical form, in lower-case hex."""
        return _format.digest(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes readable JSON, one entry a line. A failed write leaves an existing file alone."""
        _format.write(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> ModelSpec:
        """Reads what `save` wrote. Raises `OSError` or `SpecError`."""
        try:
            return cls(*_format.decode(_format.read_json(path)))
        except SpecError as error:
            raise SpecError(f"{os.fspath(path)}: {error}") from None

    def to_bytes(self) -> bytes:
        """The compressed form that travels to the coordinator."""
        return _format.compress(self)

    @classmethod
    def from_bytes(cls, blob: bytes) -> ModelSpec:
        """Reads what `to_bytes` made. Safe on untrusted input: any fault raises `SpecError`."""
        return cls(*_format.decode(_format.parse_json(_format.decompress(blob))))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelSpec) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<ModelSpec of {self.root.type or self.source}, {self.digest[:12]}>"


def reorder_kwargs(kwargs: Mapping[str, T], spec: ModelSpec) -> dict[str, T]:
    """A call's keywords in the spec's order. Raises `ValueError` if they are not the same set."""
    if spec.signature is None:
        raise ValueError("the spec has no call signature to take the order from")
    order = spec.signature.kwargs
    missing = [name for name in order if name not in kwargs]
    unexpected = [name for name in kwargs if name not in order]
    if missing or unexpected:
        raise ValueError(
            f"the keywords do not match the spec: missing {missing}, unexpected {unexpected}"
        )
    return {name: kwargs[name] for name in order}
