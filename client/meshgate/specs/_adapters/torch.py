"""torch modules, which includes those of transformers and SpikingJelly."""

from __future__ import annotations

import contextlib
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
    "all_tied_weights_keys",
}


def describe(model: object, *, weights: bool) -> ModelSpec | None:
    if isinstance(model, nn.Module):
        return ModelSpec(_ModuleWalk(weights=weights).module("", model, frozenset()), "torch")
    return None


def _wrapped(module: nn.Module) -> nn.Module | None:
    for wrapper, attribute in _WRAPPERS.items():
        if is_a(module, "torch", wrapper):
            return module._modules[attribute]
    return None


def layout_of(tensor: torch.Tensor) -> Layout:
    return _LAYOUTS.get(tensor.layout, "dense")


def describe_tensor(walk: Walk, path: str, kind: TensorKind, tensor: torch.Tensor) -> Tensor:
    lazy = nn.parameter.is_lazy(tensor)
    return Tensor(
        kind,
        None if lazy else tuple(tensor.shape),
        dtype_name(tensor.dtype),
        layout_of(tensor),
        tensor.requires_grad if kind == "parameter" else None,
        *walk.identify(path, tensor, lambda: _checksum(path, tensor)),
    )


def _checksum(path: str, tensor: torch.Tensor) -> str:
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        raise SpecError(f"weights=True needs values, and {path} has none yet")
    if is_a(tensor, "torch", "DTensor"):
        raise SpecError(
            f"weights=True needs whole tensors: describe the model before sharding {path}"
        )
    tensor = tensor.detach().cpu()
    if layout_of(tensor) != "dense":
        sparse = tensor.to_sparse(layout=torch.sparse_coo).coalesce()
        parts = _checksum(path, sparse.indices()) + _checksum(path, sparse.values())
        return checksum([parts.encode()])
    tensor = tensor.resolve_conj().contiguous()
    # numpy may be absent, and has no bfloat16.
    size = tensor.numel() * tensor.element_size()
    return checksum([(ctypes.c_char * size).from_address(tensor.data_ptr())] if size else [])


def _type_name(module: nn.Module) -> str:
    # fully_shard and replicate swap in a subclass, made of their mixin and the original class.
    cls = type(module)
    while len(cls.__bases__) == 2 and cls.__bases__[0].__module__.startswith("torch.distributed."):
        cls = cls.__bases__[1]
    return cls.__name__


def _scripted_attributes(module: Any) -> dict[str, Any]:
    known = module._concrete_type
    values = {name: getattr(module, name) for name in known.get_attributes()}
    return {
        name: value
        for name, value in {**values, **known.get_constants()}.items()
        if name not in _NOT_SETTINGS and not name.startswith("_")
    }


class _ModuleWalk(Walk):
    def __init__(self, *, weights: bool) -> None:
        super().__init__(weights=weights)
        # By a module's id, parameters that stand in for those that it holds at the moment.
        self._unflattened: dict[int, dict[str, torch.Tensor]] = {}
        self._retied: dict[int, dict[str, torch.Tensor]] = {}

    def module(self, path: str, module: nn.Module, above: frozenset[object]) -> Module:
        while (inner := _wrapped(module)) is not None:
            if is_a(module, "torch", "FullyShardedDataParallel") and module._has_params:
                self._unflatten(module._flat_param)
            module = inner
        if reference := self.back_reference(module):
            return reference
        kind: ModuleKind
        if is_a(module, "torch", "RecursiveScriptModule"):
            type_name, values = str(module.original_name), _scripted_attributes(module)
            kind = next((k for cls, k in _KINDS.items() if cls.__name__ == type_name), "module")
        else:
            type_name, values = _type_name(module), attributes(module, _NOT_SETTINGS)
            kind = next((k for cls, k in _KINDS.items() if isinstance(module, cls)), "module")
        settings, above = self.settings.read(values, above)

        children: dict[str, Node] = {}
        for name, parameter in self._parameters(module).items():
            children[name] = describe_tensor(self, join(path, name), "parameter", parameter)
        for name, buffer in module._buffers.items():
            if buffer is not None:
                children[name] = describe_tensor(self, join(path, name), "buffer", buffer)
        with self.inside(path, module):
            for name, child in module._modules.items():
                if child is not None:
                    children[name] = self.module(join(path, name), child, above)
        return Module(type_name, settings, children, kind)

    def _parameters(self, module: nn.Module) -> dict[str, torch.Tensor]:
        held = dict(module._parameters.items())
        held.pop("_flat_param", None)
        if is_a(module, "transformers", "PreTrainedModel"):
            self._retie(module)
        present = {name: tensor for name, tensor in held.items() if tensor is not None}
        # FSDP also changes the order, so its record goes first.
        unflattened = self._unflattened.get(id(module), {})
        return {**unflattened, **present, **unflattened, **self._retied.get(id(module), {})}

    def _unflatten(self, flat: Any) -> None:
        """The first FSDP keeps one shard of one flat vector, and a record of what went into it."""
        originals = {}
        for index, (info, shape) in enumerate(zip(flat._param_infos, flat._shapes, strict=True)):
            trainable = (flat._params[index] if flat._params else flat).requires_grad
            originals[id(info.module), info.param_name] = torch.empty(
                shape, dtype=flat.dtype, device="meta", requires_grad=trainable
            )
        for info in flat._shared_param_infos:
            original = originals[id(info.prim_module), info.prim_param_name]
            self._unflattened.setdefault(id(info.module), {})[info.param_name] = original
        for (owner, name), original in originals.items():
            self._unflattened.setdefault(owner, {})[name] = original

    def _retie(self, model: nn.Module) -> None:
        """`to("meta")` undoes ties, which transformers makes again when it loads the weights."""
        for target, source in getattr(model, "all_tied_weights_keys", {}).items():
            owner, _, name = target.rpartition(".")
            # A pipeline stage may have dropped either end.
            with contextlib.suppress(AttributeError):
                original, copy = model.get_parameter(source), model.get_parameter(target)
                if original.is_meta and copy.is_meta and original.shape == copy.shape:
                    holder = model.get_submodule(owner)
                    while (inner := _wrapped(holder)) is not None:
                        holder = inner
                    self._retied.setdefault(id(holder), {}).setdefault(name, original)
