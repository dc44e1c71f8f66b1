"""`diff` and `diff_pinned`: they pick the comparison that suits the two specs."""

from __future__ import annotations

from ._comparison import Comparison, Difference, Equivalence
from ._pin import CHECKPOINT, CheckpointComparison, PinComparison
from ._spec import ModelSpec


def diff(a: ModelSpec, b: ModelSpec, *, equivalent: Equivalence | None = None) -> list[Difference]:
    """Every way in which `b` differs from `a`. A subtree that one of them lacks counts once.

    `equivalent(type_a, context_a, type_b, context_b)` replaces equality as the test for two nodes
    of a call's trees. Their children are then compared by position.
    """
    _check_specs(a, b)
    comparison = Comparison(equivalent)
    if _involves_checkpoint(a, b):
        comparison = CheckpointComparison(pinned=False, equivalent=equivalent)
    comparison.values("", "source", a.source, b.source)
    comparison.specs(a, b)
    return comparison.differences


def _check_specs(*specs: object) -> None:
    for spec in specs:
        if not isinstance(spec, ModelSpec):
            raise TypeError(
                f"expected a ModelSpec, not {type(spec).__name__}: call describe() first"
            )


def diff_pinned(pinned: ModelSpec, spec: ModelSpec) -> list[Difference]:
    """As `diff`, but accepts whatever the pin leaves open.

    That is an "any" layout, and a shape, dtype, checksum, call signature or set of sparse rules
    that it does not state. A checkpoint is compared on what a checkpoint can know.
    """
    _check_specs(pinned, spec)
    if _involves_checkpoint(pinned, spec):
        comparison: Comparison = CheckpointComparison(pinned=True)
    else:
        comparison = PinComparison()
        comparison.values("", "source", pinned.source, spec.source)
    comparison.specs(pinned, spec)
    return comparison.differences


def _involves_checkpoint(a: ModelSpec, b: ModelSpec) -> bool:
    return CHECKPOINT in (a.source, b.source)
