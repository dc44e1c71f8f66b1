"""Comparisons with a side that says less: a pin that leaves things open, or a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ._diff import Comparison, Difference, check_specs, either
from ._nodes import Module, Node, Signature, SparseRule, Tensor, join, walk
from ._spec import ModelSpec

CHECKPOINT = "checkpoint"


def diff_pinned(pinned: ModelSpec, spec: ModelSpec) -> list[Difference]:
    """As `diff`, but accepts whatever the pin leaves open.

    That is an "any" layout, and a shape, dtype, checksum, call signature or set of sparse rules
    that it does not state. A checkpoint is compared on what a checkpoint can know.
    """
    check_specs(pinned, spec)
    if involves_checkpoint(pinned, spec):
        comparison: Comparison = CheckpointComparison(pinned=True)
    else:
        comparison = _PinComparison()
        comparison.values("", "source", pinned.source, spec.source)
    comparison.specs(pinned, spec)
    return comparison.differences


def involves_checkpoint(a: ModelSpec, b: ModelSpec) -> bool:
    return CHECKPOINT in (a.source, b.source)


def _filled(pin: Tensor, found: Tensor) -> Tensor:
    """The pin, with what it leaves open taken from the tensor that was found."""
    if pin == found:
        return pin
    return replace(
        pin,
        shape=found.shape if pin.shape is None else pin.shape,
        dtype=pin.dtype or found.dtype,
        layout=found.layout if pin.layout == "any" else pin.layout,
        trainable=found.trainable if pin.trainable is None else pin.trainable,
        checksum=pin.checksum or found.checksum,
    )


class _PinComparison(Comparison):
    def tensors(self, path: str, a: Tensor, b: Tensor) -> None:
        super().tensors(path, _filled(a, b), b)

    def signatures(self, a: Signature | None, b: Signature | None) -> None:
        if a is not None:
            super().signatures(a, b)

    def sparse_rules(
        self, a: Mapping[str, tuple[SparseRule, ...]], b: Mapping[str, tuple[SparseRule, ...]]
    ) -> None:
        if a:
            super().sparse_rules(a, b)


class CheckpointComparison(Comparison):
    """Compares a checkpoint with another, or with a live model.

    A checkpoint has no module types, no order and no trainability. It may lack buffers, all but one
    of a set of tied weights, and the name under which a model with a head keeps its base model.
    """

    def __init__(self, *, pinned: bool) -> None:
        super().__init__()
        self._pinned = pinned
        self._partial = False

    def specs(self, a: ModelSpec, b: ModelSpec) -> None:
        self._partial = self._pinned or a.source != b.source
        ours, theirs = a.root, b.root
        if prefix := _lost_prefix(ours, theirs):
            ours = _under(prefix, ours)
            self._note_prefix("(none)", prefix)
        elif prefix := _lost_prefix(theirs, ours):
            theirs = _under(prefix, theirs)
            self._note_prefix(prefix, "(none)")
        if a.source != CHECKPOINT:
            ours = _as_saved(ours, theirs)
        if b.source != CHECKPOINT:
            theirs = _as_saved(theirs, ours)
        self.nodes("", ours, theirs)
        if not self._partial or (a.source == b.source and a.signature):
            self.signatures(a.signature, b.signature)
        if not self._pinned or a.sparse_rules:
            self.sparse_rules(a.sparse_rules, b.sparse_rules)

    def _note_prefix(self, expected: str, found: str) -> None:
        if not self._pinned:
            self.add("", "name prefix", expected, found)

    def order(self, path: str, a: Module, b: Module) -> None:
        if not self._partial:
            super().order(path, a, b)

    def tensors(self, path: str, a: Tensor, b: Tensor) -> None:
        if self._partial:
            a, b = (
                Tensor("parameter", t.shape, t.dtype, t.layout, checksum=t.checksum) for t in (a, b)
            )
        super().tensors(path, _filled(a, b) if self._pinned else a, b)

    def settings(self, path: str, a: Mapping[str, str], b: Mapping[str, str]) -> None:
        if not self._partial:
            return super().settings(path, a, b)
        # A config.json lacks defaults, and keeps keys that the library has since dropped or moved.
        ours, theirs = _with_moved(a, b), _with_moved(b, a)
        for name in either(ours, theirs):
            if name in ours and name in theirs:
                self.values(join(path, name), "value", ours[name], theirs[name])
        return None


def _with_moved(settings: Mapping[str, str], other: Mapping[str, str]) -> Mapping[str, str]:
    """Adds the names under which older configurations keep their rotary settings."""
    moved = dict(settings)
    for name, value in settings.items():
        for old in (".", ".rope_scaling."):
            if (former := name.replace(".rope_parameters.", old)) in other:
                moved.setdefault(former, value)
    return moved


def _lost_prefix(short: Module, full: Module) -> str | None:
    """The child of `full` that has the children of `short`, if `full` itself has none of them."""
    names = short.children.keys()
    if not names or not names.isdisjoint(full.children):
        return None
    for name, child in full.children.items():
        if isinstance(child, Module) and 2 * sum(n in names for n in child.children) > len(names):
            return name
    return None


def _under(prefix: str, root: Module) -> Module:
    def moved(node: Node) -> Node:
        if isinstance(node, Module):
            return replace(node, children={n: moved(c) for n, c in node.children.items()})
        if isinstance(node, Tensor) and node.tied_to:
            return replace(node, tied_to=join(prefix, node.tied_to))
        return node

    return Module(settings=root.settings, children={prefix: moved(Module(children=root.children))})


def _as_saved(live: Module, checkpoint: Module) -> Module:
    """What a checkpoint of `live` would hold, if it made the same choices as `checkpoint`."""
    stored = {path for path, node in walk(checkpoint) if isinstance(node, Tensor)}
    covered = {
        node.tied_to or path
        for path, node in walk(live)
        if isinstance(node, Tensor) and path in stored
    }

    def saved(path: str, module: Module) -> Module:
        children: dict[str, Node] = {}
        for name, child in module.children.items():
            inner = join(path, name)
            if isinstance(child, Module):
                if (kept := saved(inner, child)).children:
                    children[name] = kept
            elif isinstance(child, Tensor) and (
                inner in stored
                or (child.kind == "parameter" and (child.tied_to or inner) not in covered)
            ):
                children[name] = child
        return Module("", module.settings, children)

    return saved("", live)
