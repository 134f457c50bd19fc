"""Runs a module in eager PyTorch and in the runtime, and compares all that can be seen."""

import copy

import providers
import torch
from torch import nn
from torch.utils import _pytree as pytree

from onnxruntime_training import ORTModule, report


class Lambda(nn.Module):
    """`function(self, ...)` as a module with the given attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def stateless(function):
    return Lambda(lambda _, *args, **kwargs: function(*args, **kwargs))


def chosen_provider():
    return {} if providers.current == "cpu" else {"providers": [providers.current]}


def strict(module, *args, **kwargs):
    return ORTModule(module, *args, fallback="error", **chosen_provider(), **kwargs)


def weight(*shape):
    return nn.Parameter(torch.randn(*shape))


def variable(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def tensors_in(structure):
    return [leaf for leaf in pytree.tree_leaves(structure) if isinstance(leaf, torch.Tensor)]


def observe_step(module, args, kwargs):
    """Outputs, gradients, and the state of the inputs and buffers after one step."""
    leaves = {
        id(t): t.detach().clone().requires_grad_(t.requires_grad)
        for t in tensors_in((args, kwargs))
    }
    copies = {key: leaf.clone() for key, leaf in leaves.items()}
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda t: copies[id(t)], (args, kwargs))
    module.zero_grad()
    result = module(*args, **kwargs)
    outputs = tensors_in(result)
    differentiable = [t for t in [*outputs, *copies.values()] if t.requires_grad]
    generator = torch.Generator().manual_seed(1)
    seeds = [
        torch.randn(t.shape, dtype=t.dtype, device="cpu", generator=generator)
        for t in differentiable
    ]
    seeds = [seed.to(t.device) for seed, t in zip(seeds, differentiable, strict=True)]
    torch.autograd.backward(differentiable, seeds)
    return {
        "outputs": outputs,
        "numbers": [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, int | float)],
        "requires_grad": [t.requires_grad for t in outputs],
        "inputs": list(copies.values()),
        "input gradients": [leaf.grad for leaf in leaves.values()],
        "gradients": {name: p.grad for name, p in module.named_parameters()},
        "state": dict(module.state_dict()),
    }


def moved(structure, device):
    copies = {id(t): t.to(device) for t in tensors_in(structure)}
    return pytree.tree_map_only(torch.Tensor, lambda t: copies[id(t)], structure)


class Twins:
    """A module in the runtime, beside a copy of it in eager."""

    def __init__(self, module, fallback="error", **tolerances):
        self.eager = copy.deepcopy(module)
        if providers.device != "cpu":
            module.to(providers.device)
        self.ours = ORTModule(module, fallback=fallback, **chosen_provider())
        self.tolerances = tolerances

    def __iter__(self):
        return iter((self.eager, self.ours))

    @property
    def report(self):
        return report(self.ours)

    def step(self, *args, **kwargs):
        expected = observe_step(self.eager, args, kwargs)
        if providers.device == "cpu":
            actual = observe_step(self.ours, args, kwargs)
        else:
            with torch.device(providers.device):
                actual = observe_step(self.ours, *moved((args, kwargs), providers.device))
            actual = moved(actual, "cpu")
        torch.testing.assert_close(actual, expected, equal_nan=True, **self.tolerances)
        return self

    def runtime_step(self, *args, **kwargs):
        """For modules with Functions, whose first call is eager."""
        self.step(*args, **kwargs)
        calls = self.report.runtime_calls
        self.step(*args, **kwargs)
        assert self.report.runtime_calls == calls + 1
        return self


def around(apply):
    """Layers on both sides of a call, so that gradients must pass through it."""
    return Lambda(
        lambda m, x: m.after(apply(m.before(x))), before=nn.Linear(4, 4), after=nn.Linear(4, 2)
    )
