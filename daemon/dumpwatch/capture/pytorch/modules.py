"""How PyTorch's modules are built, and which of them hold which."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ..framework import Module
from ..identity import ByIdentity
from ..models import REGISTERED, Model, kinds_of
from ..session import Unsupported

_WRAPPERS = {"DistributedDataParallel", "DataParallel", "OptimizedModule", "FullyShardedDataParallel"}
_WRAPPERS |= {"CheckpointWrapper", "OffloadWrapper", "_FabricModule"}
_FSDP = {"FSDPModule", "FullyShardedDataParallel"}
_SHARDED = _FSDP | {"DTensor", "ShardedTensor"}
_COMMUNICATING = _SHARDED | {"SyncBatchNorm", "DDP"}
_MODAL = {"_DropoutNd", "_BatchNorm", "MultiheadAttention", "RNNBase"}


PARENTS: ByIdentity[weakref.ref[Module]] = ByIdentity()
"""Under Lightning, the module that names the layers is never called itself."""
OWNERS: ByIdentity[bool] = ByIdentity()
"""The modules that have weights of their own. Of those that run inside compiled code, no call is ever seen."""


def note_part(module: Module, name: str, part: Any) -> None:
    """A module is given a submodule or a weight."""
    if isinstance(part, torch.Tensor):
        REGISTERED.weights += OWNERS.get(module) is not None and name in module._parameters
        OWNERS.put(module, True)
    elif part is not None and ((known := PARENTS.get(part)) is None or known() is None):
        PARENTS.put(part, weakref.ref(module))


def owners_of(weights: list[Any]) -> list[Module]:
    wanted = set(map(id, weights))
    return [module for module, _ in OWNERS.items() if not wanted.isdisjoint(map(id, module._parameters.values()))]


class TorchModel(Model):
    @staticmethod
    def root_of(module: Module) -> Module:
        for _ in range(100):
            parent = (PARENTS.get(module) or (lambda: None))()
            if parent is None or not any(module is child for child in parent._modules.values()):
                break
            module = parent
        return module

    @staticmethod
    def children(module: Module) -> Iterator[tuple[str, Module]]:
        wraps = kinds_of(module) & _WRAPPERS
        return (("" if wraps else name, child) for name, child in module._modules.items())

    @staticmethod
    def own(module: Module, kind: str) -> dict[str, Any]:
        return getattr(module, kind, {})

    @staticmethod
    def mode_matters(module: Module) -> bool:
        rate = getattr(module, "p", getattr(module, "dropout", 1)) if kinds_of(module) & _MODAL else 0
        return bool(rate)

    def note_kinds(self, kinds: set[str]) -> None:
        if "DeepSpeedEngine" in kinds:
            raise Unsupported("DeepSpeed keeps the gradients to itself")
        self.is_sharded = bool(kinds & _SHARDED)
        if kinds & _FSDP:
            # The newer FSDP has one axis of a mesh, and the older none. Any other is tensor parallelism.
            axes = (len(getattr(each, "placements", ())) for _, each in self.tensors("_parameters"))
            self.splits_data = max(axes, default=0) <= ("FSDPModule" in kinds)
        self.communicates |= bool(kinds & _COMMUNICATING) and torch.distributed.is_initialized()
