"""Makes every integer that a function passes to torch depend on a tensor's size."""

import torch
from harness import stateless
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

RULER = torch.zeros(7)


class _Shifted(TorchFunctionMode):
    def __init__(self, zero):
        super().__init__()
        self.zero = zero

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.interpolate and kwargs["scale_factor"]:
            return func(*args, **kwargs)  # Its factors are floats, which torch cannot trace.
        shift = lambda x: x + self.zero if type(x) is int else x
        args, kwargs = pytree.tree_map(shift, (args, kwargs or {}))
        return func(*args, **kwargs)


def with_traced_sizes(function):
    """A module that takes `RULER` first, and adds `len(ruler) - 7` to each integer argument."""

    def forward(ruler, *args, **kwargs):
        with _Shifted(ruler.shape[0] - 7):
            return function(*args, **kwargs)

    return stateless(forward)
