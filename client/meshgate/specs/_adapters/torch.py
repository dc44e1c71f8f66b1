"""torch modules, which includes those of transformers and SpikingJelly."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import nn

from .._nodes import Layout, Module, ModuleKind, Node, SpecError, Tensor, TensorKind, join
from .._settings import attributes, dtype_name, is_a
from .._spec import ModelSpec
from ._common import Walk, checksum

# Wrappers are known by type, since a real child may well be called `module`.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
_KINDS: dict[type, ModuleKind] = {
    nn.Sequential: "module_list",
    nn.ModuleList: "module_list",
    nn.ModuleDict: "module_dict",
    nn.ParameterList: "parameter_list",
    nn.ParameterDict: "parameter_dict",
}
_LAYOUTS: dict[torch.layout, Layout] = {
    torch.sparse_coo: "coo",
    torch.sparse_csr: "csr",
    torch.sparse_csc: "csc",
    torch.sparse_bsr: "bsr",
    torch.sparse_bsc: "bsc",
}
# How a module is being run, as opposed to what it computes.
_NOT_SETTINGS = frozenset(vars(nn.Module())) | {
    "forward",
    "gradient_checkpointing",
    "inplace",
    "generation_config",
    "name_or_path",
}


def describe(model: object, *, weights: bool) -> ModelSpec | None:
    if isinstance(model, nn.Module):
        return ModelSpec(_ModuleWalk(weights=weights).module("", model, frozenset()), "torch")
    return None


def unwrap(module: nn.Module) -> nn.Module:
    for wrapper, attribute in _WRAPPERS.items():
        if is_a(module, "torch", wrapper):
            return unwrap(getattr(module, attribute))
    return module


def layout_of(tensor: torch.Tensor) -> Layout:
    return _LAYOUTS.get(tensor.layout, "dense")


def describe_tensor(walk: Walk, path: str, kind: TensorKind, tensor: torch.Tensor) -> Tensor:
    lazy = isinstance(tensor, nn.parameter.UninitializedTensorMixin)
    return Tensor(
        kind,
        None if lazy else tuple(tensor.shape),
        dtype_name(tensor.dtype),
        layout_of(tensor),
        tensor.requires_grad if kind == "parameter" else None,
        *walk.identify(path, tensor, lambda: _checksum(path, tensor)),
    )


def _checksum(path: str, tensor: torch.Tensor) -> str:
    if tensor.is_meta or isinstance(tensor, nn.parameter.UninitializedTensorMixin):
        raise SpecError(f"weights=True needs values, and {path} has none yet")
    if is_a(tensor, "torch", "DTensor"):
        raise SpecError(
            f"weights=True needs whole tensors: describe the model before sharding {path}"
        )
    tensor = tensor.detach().cpu()
    if layout_of(tensor) != "dense":
        sparse = tensor.to_sparse_coo().coalesce()
        parts = _checksum(path, sparse.indices()) + _checksum(path, sparse.values())
        return checksum(parts.encode())
    tensor = tensor.resolve_conj().contiguous()
    # numpy may be absent, and has no bfloat16.
    size = tensor.numel() * tensor.element_size()
    return checksum((ctypes.c_char * size).from_address(tensor.data_ptr()) if size else b"")


def _type_name(module: nn.Module) -> str:
    # fully_shard and replicate swap in a subclass, made of their mixin and the original class.
    cls = type(module)
    while len(cls.__bases__) == 2 and cls.__bases__[0].__module__.startswith("torch.distributed."):
        cls = cls.__bases__[1]
    return cls.__name__


class _ModuleWalk(Walk):
    def module(self, path: str, module: nn.Module, above: frozenset[object]) -> Module:
        module = unwrap(module)
        if reference := self.back_reference(module):
            return reference
        values: dict[str, Any] = attributes(module, _NOT_SETTINGS)
        settings, above = self.settings.read(values, above)
        children: dict[str, Node] = {}
        for name, parameter in module._parameters.items():
            if parameter is not None:
                children[name] = describe_tensor(self, join(path, name), "parameter", parameter)
        for name, buffer in module._buffers.items():
            if buffer is not None:
                children[name] = describe_tensor(self, join(path, name), "buffer", buffer)
        with self.inside(path, module):
            for name, child in module._modules.items():
                if child is not None:
                    children[name] = self.module(join(path, name), child, above)
        kind = next((kind for cls, kind in _KINDS.items() if isinstance(module, cls)), "module")
        return Module(_type_name(module), settings, children, kind)
