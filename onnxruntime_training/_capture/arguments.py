"""The arguments of one call, split into tensors and a description of everything else."""

from typing import Any

import torch

from .._torch_private import is_lazy_zero as is_zero
from .snapshot import ATOMS, Snapshot, atom_token


def snapshot_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Snapshot:
    roots = {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
    return Snapshot.whole(roots)


class Arguments:
    """Lists tensors and objects in the order that `snapshot_of` does."""

    __slots__ = ("args", "key", "kwargs", "objects", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = args
        self.kwargs = kwargs
        self.objects: list[object] = []
        tensors: dict[int, torch.Tensor] = {}
        tokens: list[object] = []
        # Nearly every call passes only tensors and immutable values, and needs no snapshot.
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor) and not value.__dict__:
                seen = id(value) in tensors
                tokens.append(list(tensors).index(id(value)) if seen else None)
                tensors[id(value)] = value
            elif isinstance(value, ATOMS):
                tokens.append(atom_token(value))
            else:
                snapshot = snapshot_of(args, kwargs)
                tensors = dict(enumerate(snapshot.tensors))
                tokens, self.objects = snapshot.tokens, snapshot.objects
                break
        self.tensors = list(tensors.values())
        kinds = [
            (type(t), t.dtype, t.ndim, t.requires_grad, t.device, t.layout, t.is_neg(), is_zero(t))
            for t in self.tensors
        ]
        self.key = (tuple(kwargs), tokens, kinds)
