"""Compares random modules with eager PyTorch, and shrinks each one that differs.

    python test/python/differential/hunt.py FIRST_SEED END_SEED [--declined]

Each module is called with several shapes, layouts, precisions and thread counts, on one wrapper.
"""

import collections
import copy
import dataclasses
import math
import sys
import warnings

import torch
from programs import generate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from onnxruntime_training import ORTModule, report
from onnxruntime_training.ortmodule import ORTModuleFallbackException

# A tensor may differ by ROUNDINGS times epsilon times its norm, or by TIMES_EAGERS_ERROR times the
# change in eager's result when it is computed in float64 or with different rounding.
ROUNDINGS, TIMES_EAGERS_ERROR, TRIALS = 4, 4, 6
USERS_ERRORS = (RuntimeError, IndexError, ValueError, ArithmeticError)


class Difference(Exception):
    pass


class _Jitter(TorchDispatchMode):
    """Perturbs each floating-point result by about one rounding error."""

    def __init__(self, seed):
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.native_batch_norm_backward.default:
            # With an axis of size 1, torch's kernel can misread the layout, and fails gradcheck.
            args = (*(t.clone(memory_format=torch.contiguous_format) for t in args[:2]), *args[2:])
        results = op(*args, **kwargs or {})
        for result in [] if op.is_view else tree_leaves(results):
            if torch.is_tensor(result) and result.is_floating_point() and all(result.stride()):
                noise = torch.randn(result.shape, generator=self._generator, dtype=torch.float64)
                result.data.copy_(result.data * (1 + noise * torch.finfo(result.dtype).eps))
        return results


def observe(module, program, call, dtype):
    """All that a caller can see of one step, by name."""
    leaves, arguments = call.inputs(dtype)
    module.to(dtype).zero_grad()
    is_autocast = call.precision == "autocast" and dtype == call.dtype
    with torch.autocast("cpu", torch.bfloat16, enabled=is_autocast):
        seen = dict(zip(program.results, module(*arguments), strict=True))
    starts = [seen[name] for name in program.differentiated]
    starts = [t for t in starts if torch.is_tensor(t) and t.requires_grad]
    torch.autograd.backward(starts, [_pattern(t) for t in starts])
    seen |= {f"argument {index}": argument for index, argument in enumerate(arguments)}
    tensors = {name: t for name, t in seen.items() if torch.is_tensor(t)}
    places = {n: t.untyped_storage().data_ptr() for n, t in tensors.items() if t.numel()}
    seen["sharing"] = [(a, b) for a in places for b in places if a < b and places[a] == places[b]]
    seen["layouts"] = {name: _layout(t) for name, t in tensors.items()}
    seen["needs"] = [name for name, t in tensors.items() if t.requires_grad]
    seen |= {f"gradient {index}": leaf.grad for index, leaf in enumerate(leaves)}
    seen |= {f"gradient {name}": p.grad for name, p in module.named_parameters()}
    return seen | {name: buffer.clone() for name, buffer in module.named_buffers()}


def _layout(tensor):
    """The axes longer than 1 in memory order, which decides whether `view` works."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1 and tensor.stride(axis)]
    return sorted(axes, key=lambda axis: -tensor.stride(axis)) if tensor.numel() else []


def _pattern(like):
    """Numbers that every type holds exactly."""
    return ((torch.arange(like.numel()) * 7 % 11 - 4.5) / 4).view(like.shape).to(like.dtype)


def _distance(a, b):
    if not (torch.is_tensor(a) and torch.is_tensor(b)):
        return 0 if type(a) is type(b) and a == b else math.inf
    if a.shape != b.shape:
        return math.inf
    a, b = a.detach().double(), b.detach().double()
    is_same = (a == b) | (a.isnan() & b.isnan())
    return float((a - b).masked_fill(is_same, 0).norm().nan_to_num(math.inf, math.inf))


def _rounding(value):
    if not (torch.is_tensor(value) and value.is_floating_point()):
        return 0
    limits, finite = torch.finfo(value.dtype), value.detach().double().nan_to_num(0, 0, 0)
    return ROUNDINGS * limits.eps * float(finite.norm() + limits.tiny * value.numel())


def _variants(module, program, call):
    yield observe(copy.deepcopy(module), program, call, torch.float64)
    for trial in range(TRIALS):
        with _Jitter(trial):
            variant = observe(copy.deepcopy(module), program, call, call.dtype)
        yield variant


def _check(actual, expected, variants):
    suspects = {}
    for name, value in expected.items():
        ours = actual[name]
        if getattr(ours, "dtype", None) != getattr(value, "dtype", None):
            raise Difference(f"{name} has another type\n{ours}\n{value}")
        if (distance := _distance(ours, value)) > _rounding(value):
            suspects[name] = distance
    while suspects:
        try:
            variant = next(variants)
        except StopIteration:
            name = next(iter(suspects))
            raise Difference(f"{name} differs\n{actual[name]}\n{expected[name]}") from None
        except USERS_ERRORS:  # Rounding decides whether the call is valid at all.
            return
        suspects = {
            name: distance
            for name, distance in suspects.items()
            if not torch.is_tensor(expected[name])
            or distance > TIMES_EAGERS_ERROR * _distance(variant[name], expected[name])
        }


def compare(program):
    """Returns each call's outcome, or why it was declined. Raises a Difference on a mismatch."""
    eager, ours = program.module(), ORTModule(program.module(), fallback="error")
    outcomes, threads = [], torch.get_num_threads()
    try:
        for call in program.calls:
            torch.set_num_threads(call.threads)
            calls = report(ours).runtime_calls
            outcome = _step(eager, ours, program, call)
            if (
                outcome.startswith("same") and report(ours).runtime_calls == calls
            ):  # The call ran eagerly to record a new Function.
                outcome = _step(eager, ours, program, call)
            outcomes.append(outcome)
    finally:
        torch.set_num_threads(threads)
    return outcomes


def _step(eager, ours, program, call):
    ours.to(call.dtype).load_state_dict(eager.to(call.dtype).state_dict())
    before = copy.deepcopy(eager)
    try:
        expected = observe(eager, program, call, call.dtype)
    except USERS_ERRORS:
        return "invalid"
    try:
        actual = observe(ours, program, call, call.dtype)
    except ORTModuleFallbackException as error:
        return str(error)
    except Exception as error:
        raise Difference(f"only ours raises {type(error).__name__}\n{error}") from error
    has_same_layouts = actual.pop("layouts") == expected.pop("layouts")
    _check(actual, expected, _variants(before, program, call))
    return "same" if has_same_layouts else "same but for a layout"


def _smaller(program):
    for field in ("calls", "results", "lines"):
        items = getattr(program, field)
        for index in reversed(range(len(items) * (len(items) > 1))):
            less = dataclasses.replace(program, **{field: items[:index] + items[index + 1 :]})
            kept = tuple(name for name in less.differentiated if name in less.results)
            yield dataclasses.replace(less, differentiated=kept)


def shrink(program, difference):
    """Removes calls, results and lines from the program for as long as it still differs."""
    for candidate in _smaller(program):
        try:
            compare(candidate)
        except Difference as found:
            return shrink(candidate, found)
        except NameError:
            continue
    return f"{program}\n{difference}"


def hunt(seed):
    """The outcomes of the seed's calls. On a mismatch, raises with the shrunken program."""
    with warnings.catch_warnings(action="ignore"):
        program = generate(seed)
        try:
            return compare(program)
        except Difference as difference:
            raise AssertionError(f"seed {seed}\n{shrink(program, difference)}") from None


def main(first, end, *flags):
    torch.set_printoptions(threshold=24, edgeitems=2, precision=6)
    totals = collections.Counter()
    for seed in range(int(first), int(end)):
        try:
            outcomes = hunt(seed)
        except AssertionError as error:
            print(error, end="\n\n", flush=True)
            outcomes = ["DIFFERENT"]
        known = ("same", "same but for a layout", "invalid", "DIFFERENT")
        totals.update(outcome if outcome in known else "declined" for outcome in outcomes)
        for reason in set(outcomes).difference(known) if "--declined" in flags else ():
            print(f"seed {seed} was declined: {reason}", flush=True)
    print(dict(totals))
    return totals["DIFFERENT"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
