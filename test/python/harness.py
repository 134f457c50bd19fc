"""Runs a module in eager PyTorch and in the runtime, and compares all that can be seen."""

import copy
import functools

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


def observe_step(module, args, kwargs, *, coarse_seeds=False):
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
    draw = functools.partial(torch.randn, device="cpu", generator=generator)
    seeds = [  # Coarse output gradients are exact in every float type.
        (draw(t.shape) * 16).round() / 16 if coarse_seeds else draw(t.shape, dtype=t.dtype)
        for t in differentiable
    ]
    seeds = [seed.to(t.device, t.dtype) for seed, t in zip(seeds, differentiable, strict=True)]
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
        torch.testing.assert_close(*self._observe(args, kwargs), equal_nan=True, **self.tolerances)
        return self

    def _observe(self, args, kwargs, **options):
        """What one step shows in the runtime, and what it shows in eager."""
        expected = observe_step(self.eager, args, kwargs, **options)
        if providers.device == "cpu":
            return observe_step(self.ours, args, kwargs, **options), expected
        with torch.device(providers.device):
            actual = observe_step(self.ours, *moved((args, kwargs), providers.device), **options)
        return moved(actual, "cpu"), expected

    def runtime_step(self, *args, **kwargs):
        """For modules with Functions, whose first call is eager."""
        self.step(*args, **kwargs)
        calls = self.report.runtime_calls
        self.step(*args, **kwargs)
        assert self.report.runtime_calls == calls + 1
        return self


class NearTwins(Twins):
    """For long computations, where no flat tolerance suits both large and small tensors.

    Each tensor may differ by a fraction of its norm, plus a multiple of eager's own error against
    float64. The second term covers a gradient that should be zero, which is all rounding error.
    """

    SHARES = {
        torch.float64: 1e-10,
        torch.float32: 1e-5,
        torch.float16: 2**-8,
        torch.bfloat16: 2**-5,
    }
    TIMES_EAGERS_ERROR = 10

    def step(self, *args, **kwargs):
        wide = {
            id(t): t.double() if t.is_floating_point() else t for t in tensors_in((args, kwargs))
        }
        given = pytree.tree_map_only(torch.Tensor, lambda t: wide[id(t)], (args, kwargs))
        for ours, eager in zip(self.ours.buffers(), self.eager.buffers(), strict=True):
            ours.data.copy_(eager)  # Keep rounding errors from building up over steps.
        try:
            exact = observe_step(copy.deepcopy(self.eager).double(), *given, coarse_seeds=True)
        except RuntimeError:  # An operator lacks float64, so only the first term is allowed.
            exact = None
        actual, expected = self._observe(args, kwargs, coarse_seeds=True)
        assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
        others = map(pytree.tree_leaves, (expected, exact or expected))
        for (path, ours), *rest in zip(pytree.tree_leaves_with_path(actual), *others, strict=True):
            self._assert_near(pytree.keystr(path), ours, *rest)
        return self

    def _assert_near(self, name, ours, eager, exact):
        if not (torch.is_tensor(ours) and torch.is_tensor(eager) and eager.is_floating_point()):
            torch.testing.assert_close(ours, eager, equal_nan=True, msg=lambda m: f"{name}: {m}")
            return
        assert (ours.dtype, ours.shape) == (eager.dtype, eager.shape), name
        share, tiny = self.SHARES[eager.dtype], torch.finfo(eager.dtype).tiny
        ours, eager, exact = (t.detach().to(ours.dtype).double() for t in (ours, eager, exact))
        is_same = (ours == eager) | (ours.isnan() & eager.isnan())
        eager = eager.where(eager.isfinite(), exact)  # Eager's intermediates may overflow.
        is_same |= (ours == eager) | (ours.isnan() & eager.isnan())
        error = (ours - eager)[~is_same].norm()
        size, noise = (t.nan_to_num(0, 0, 0).norm() for t in (eager, eager - exact))
        allowed = share * (size + tiny * eager.numel()) + self.TIMES_EAGERS_ERROR * noise
        assert error <= allowed, f"{name} is off by {error:.3g} of {size:.3g}, over {allowed:.3g}"


def around(apply):
    """Layers on both sides of a call, so that gradients must pass through it."""
    return Lambda(
        lambda m, x: m.after(apply(m.before(x))), before=nn.Linear(4, 4), after=nn.Linear(4, 2)
    )
