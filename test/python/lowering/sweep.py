"""Runs torch's own samples of its differentiable operators through ORTModule, beside eager.

    python test/python/lowering/sweep.py [samples of each operator] [operator...]

It needs the package `expecttest`, takes minutes, and fails if any result or gradient differs. One
sample of each runs again with a traced size in each integer argument.
"""

import collections
import itertools
import sys
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db

sys.path.insert(0, str(Path(__file__).parents[1]))
from harness import Twins, observe_step, stateless
from traced_sizes import RULER, with_traced_sizes

# Their results are random, or memory that was never written.
UNREPEATABLE = ("dropout", "rrelu", "normal", "bernoulli", "fractional_max", "_lowrank", "empty")
RANKS = ["native", "ATen", "refused", "WRONG"]


def outcome(op, sample, ruler=None):
    function = op.op
    if function.__name__ == "<lambda>" and "wrapper_set_seed" in function.__code__.co_names:
        function = torch.nn.functional if op.name.startswith("nn.") else torch
        function = getattr(function, op.name.rpartition(".")[2])
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    if any(kwargs.get(name) for name in ("dropout_p", "sparse", "sparse_grad")):
        return None
    wrap = stateless if ruler is None else with_traced_sizes
    args = args if ruler is None else (ruler, *args)
    twins = Twins(wrap(lambda *a, **k: function(*a, **k)), rtol=1e-6, atol=1e-7)
    try:
        first, second = (observe_step(twins.eager, args, kwargs) for _ in range(2))
        torch.testing.assert_close(first, second, equal_nan=True)
    except Exception:
        return None  # Eager itself fails on the sample, or is random.
    try:
        twins.step(*args, **kwargs)
    except AssertionError as error:
        return "WRONG", " ".join(str(error).split())[-200:]
    except Exception as error:
        return "refused", f"{type(error).__name__}: {error}"[:160]
    return ("ATen", " ".join(twins.report.aten_ops)) if twins.report.aten_ops else ("native", "")


def main(count="3", *names):
    warnings.simplefilter("ignore")
    totals = collections.Counter()
    for op in op_db:
        if not op.supports_autograd or torch.float64 not in op.supported_backward_dtypes("cpu"):
            continue
        if (names and op.name not in names) or any(word in op.name for word in UNREPEATABLE):
            continue
        samples = list(itertools.islice(op.sample_inputs("cpu", torch.float64, True), 200))
        chosen = samples[:: -max(len(samples) // int(count), 1)][: int(count)]
        found = [outcome(op, sample) for sample in chosen]
        found += [outcome(op, sample, RULER) for sample in chosen[:1]]
        if outcomes := list(filter(None, found)):
            worst, detail = max(outcomes, key=lambda pair: RANKS.index(pair[0]))
            totals[worst] += 1
            print(worst, op.full_name, detail, flush=True)
    print(dict(totals))
    return totals["WRONG"] > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
