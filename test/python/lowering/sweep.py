"""Runs torch's own samples of its differentiable operators through ORTModule, beside eager.

    python test/python/lowering/sweep.py [--samples N] [--types TYPE...] [OPERATOR...]

It needs the package `expecttest`, takes minutes, and fails if any result or gradient differs. Each
sample runs again with shorter axes, on the same wrapper. In float64, one sample of each operator
also runs with a traced size in each integer argument.
"""

import argparse
import collections
import itertools
import sys
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness import NearTwins, Twins, observe_step, stateless, tensors_in
from traced_sizes import RULER, with_traced_sizes

# Their results are random, or memory that was never written.
UNREPEATABLE = ("dropout", "rrelu", "normal", "bernoulli", "fractional_max", "_lowrank", "empty")
RANKS = ["native", "ATen", "refused", "WRONG"]
TYPES = ["float64", "bfloat16", "float16"]


def variations(arguments):
    """The arguments, and then the same with every axis of some length cut by one."""
    yield arguments
    tensors = [t for t in tensors_in(arguments) if t.layout == torch.strided and t is not RULER]
    for length in list(dict.fromkeys(n for t in tensors for n in t.shape if n > 1))[:2]:
        cuts = {id(t): t[tuple(slice(n - (n == length)) for n in t.shape)] for t in tensors}
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda t, c=cuts: c.get(id(t), t), arguments
        )
        yield args, kwargs | segments_within(args, kwargs)


def segments_within(args, kwargs):
    """A segment reduction's offsets or lengths, cut to end within its data.

    Eager does not check them all, and would read past the end of data that has been shortened.
    """
    if "axis" not in kwargs or not kwargs.keys() & {"offsets", "lengths"}:
        return {}
    data = next(t for t in tensors_in(args) if t is not RULER)
    size = data.shape[kwargs["axis"]]
    if "offsets" in kwargs:
        return {"offsets": kwargs["offsets"].clamp(max=size)}
    ends = kwargs["lengths"].cumsum(-1).clamp(max=size)
    return {"lengths": ends.diff(prepend=torch.zeros_like(ends[..., :1]))}


def is_repeatable(module, args, kwargs):
    """False if eager itself fails on the sample, or is random."""
    try:
        first, second = (observe_step(module, args, kwargs) for _ in range(2))
        torch.testing.assert_close(first, second, equal_nan=True)
    except Exception:
        return False
    return True


def outcomes(op, sample, dtype, ruler=None):
    function = op.op
    if function.__name__ == "<lambda>" and "wrapper_set_seed" in function.__code__.co_names:
        function = torch.nn.functional if op.name.startswith("nn.") else torch
        function = getattr(function, op.name.rpartition(".")[2])
    given = (sample.input, *sample.args)
    if any(sample.kwargs.get(name) for name in ("dropout_p", "sparse", "sparse_grad")):
        return
    module = (stateless if ruler is None else with_traced_sizes)(lambda *a, **k: function(*a, **k))
    twins = Twins(module, rtol=1e-6, atol=1e-7) if dtype == torch.float64 else NearTwins(module)
    for args, kwargs in variations((given if ruler is None else (ruler, *given), sample.kwargs)):
        if not is_repeatable(twins.eager, args, kwargs):
            continue
        try:
            twins.step(*args, **kwargs)
        except AssertionError as error:
            yield "WRONG", f"{sample.summary()} {' '.join(str(error).split())[-200:]}"
        except Exception as error:
            yield "refused", f"{type(error).__name__}: {error}"[:160]
        else:
            yield ("ATen", " ".join(ops)) if (ops := twins.report.aten_ops) else ("native", "")


def sweep(dtype, count, names):
    totals = collections.Counter()
    for op in op_db:
        if not op.supports_autograd or dtype not in op.supported_backward_dtypes("cpu"):
            continue
        if (names and op.name not in names) or any(word in op.name for word in UNREPEATABLE):
            continue
        torch.manual_seed(0)
        samples = list(itertools.islice(op.sample_inputs("cpu", dtype, True), 200))
        chosen = samples[:: -max(len(samples) // count, 1)][:count]
        found = [outcome for sample in chosen for outcome in outcomes(op, sample, dtype)]
        if chosen and dtype == torch.float64:
            found += itertools.islice(outcomes(op, chosen[0], dtype, RULER), 1)
        if found:
            worst, detail = max(found, key=lambda pair: RANKS.index(pair[0]))
            totals[worst] += 1
            print(worst, dtype, op.full_name, detail, flush=True)
    print(dtype, dict(totals))
    return totals["WRONG"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="OPERATOR")
    parser.add_argument("--samples", type=int, default=3, help="of each operator")
    parser.add_argument("--types", nargs="+", default=TYPES, choices=[*TYPES, "float32"])
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    return sum(sweep(getattr(torch, name), given.samples, given.names) for name in given.types) > 0


if __name__ == "__main__":
    sys.exit(main())
