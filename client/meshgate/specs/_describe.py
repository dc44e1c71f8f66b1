"""`describe`: finds the adapter for a model."""

from __future__ import annotations

import importlib
import os

from ._spec import ModelSpec

# An adapter is a module with `describe(model, *, weights) -> ModelSpec | None`, which answers None
# for what is not its own. It is tried only once the program has imported the framework.
_ADAPTERS = {"torch": "torch"}


def describe(model: object, *, weights: bool = False) -> ModelSpec:
    """The spec of a model."""
    import sys

    if isinstance(model, ModelSpec):
        return model
    if isinstance(model, str | os.PathLike):
        from ._files import describe_path

        return describe_path(model, weights=weights)
    for framework, name in _ADAPTERS.items():
        if framework in sys.modules:
            adapter = importlib.import_module(f"{__package__}._adapters.{name}")
            spec: ModelSpec | None = adapter.describe(model, weights=weights)
            if spec is not None:
                return spec
    raise TypeError(f"cannot describe a {type(model).__name__}: expected a torch.nn.Module")
