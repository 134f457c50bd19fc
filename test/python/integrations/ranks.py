"""The scenarios of test_distributed.py, which every rank runs in turn under torchrun."""

import contextlib
import copy
import datetime
import json
import math
import sys
import traceback
import warnings
from pathlib import Path

import expert_parallel
import pytest
import torch
import torch.distributed as dist
from harness import Lambda, Twins, strict
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from onnxruntime_training import DebugOptions, ORTModule, profile, report
from onnxruntime_training.ortmodule import _heuristics

WIDTH = expert_parallel.WIDTH
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(WIDTH))
        self.body = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH)
        )

    def forward(self, x):
        return x + self.gain * self.body(x)


def blocks(count, wrap=lambda block: block):
    torch.manual_seed(0)
    return nn.Sequential(*(wrap(Block()) for _ in range(count)), nn.Linear(WIDTH, 1))


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def follow_one_process(parallel, single, weights_of=lambda model: list(model.parameters())):
    """Each rank takes its half of a batch that `single` takes whole."""
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.05) for model in (parallel, single)]
    for rows in (4, 6, 3):
        joined = torch.randn(2, rows, WIDTH)
        parallel(joined[dist.get_rank()]).square().mean().backward()
        single(joined.flatten(0, 1)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_close(weights_of(parallel), list(single.parameters()))


@scenario
def ddp_equals_one_process():
    for options in ({}, {"bucket_cap_mb": 0.02, "gradient_as_bucket_view": True}):
        model = strict(blocks(3))
        follow_one_process(DistributedDataParallel(model, **options), blocks(3))
        assert (report(model).runtime_calls, report(model).captures) == (3, 1)


@scenario
def ddp_with_a_checkpoint_around_the_wrapper():
    inner = strict(blocks(3))
    outer = Lambda(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=inner)
    follow_one_process(DistributedDataParallel(outer, bucket_cap_mb=0.02), blocks(3))
    assert report(inner).captures == 1


@scenario
def ddp_no_sync():
    single, model = blocks(2), strict(blocks(2))
    parallel = DistributedDataParallel(model, bucket_cap_mb=0.02)
    local = copy.deepcopy(single)
    first, second = torch.randn(2, 2, 4, WIDTH)
    with parallel.no_sync():
        parallel(first[dist.get_rank()]).mean().backward()
    local(first[dist.get_rank()]).mean().backward()
    assert_close(gradients(parallel), gradients(local))
    parallel(second[dist.get_rank()]).mean().backward()
    (single(first).mean() + single(second).mean()).backward()
    assert_close(gradients(parallel), gradients(single))


@scenario
def ddp_unused_parameters():
    """Each rank uses its own head. The third head never runs, and the fourth's result is unused."""

    def forward(m, x, head):
        hidden = m.trunk(x)
        return m.heads[head](hidden), m.heads[3](hidden)

    single = Lambda(forward, trunk=Block(), heads=nn.ModuleList(Block() for _ in range(4)))
    eager, ours = (
        DistributedDataParallel(wrap(copy.deepcopy(single)), find_unused_parameters=True)
        for wrap in (lambda model: model, strict)
    )
    for step in range(2):
        joined = torch.randn(2, 4, WIDTH)
        for model in (single, eager, ours):
            model.zero_grad()
        for model in (eager, ours):
            model(joined[dist.get_rank()], (dist.get_rank() + step) % 2)[0].mean().backward()
        for rank in range(2):
            (single(joined[rank], (rank + step) % 2)[0].mean() / 2).backward()
        assert_close(gradients(ours), gradients(eager))
        assert_close(gradients(ours.module.trunk), gradients(single.trunk))
        assert_close(gradients(ours.module.heads[:3]), gradients(single.heads[:3]))


@scenario
def all_reduce_overlaps_backward():
    def hook(_, bucket):
        kernels_before.append(len(recorded._events))
        return allreduce_hook(None, bucket)

    model = strict(blocks(6))
    parallel = DistributedDataParallel(model, bucket_cap_mb=0.015)
    parallel.register_comm_hook(None, hook)
    for _ in range(3):  # The buckets settle in the second step.
        kernels_before = []
        with profile(model) as recorded:
            loss = parallel(torch.randn(4, WIDTH)).sum()
            in_forward = len(recorded._events)
            loss.backward()
    done = [(n - in_forward) / (len(recorded._events) - in_forward) for n in kernels_before]
    assert len(set(done)) >= 5, done
    assert done[0] < 0.25, done


@scenario
def fully_shard_of_wrapped_blocks():
    model = blocks(2, strict)
    for part in (model[0], model[1], model):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    model[0].set_reshard_after_backward(True)
    follow_one_process(model, blocks(2), lambda m: [p.full_tensor() for p in m.parameters()])
    assert [(report(b).runtime_calls, report(b).captures) for b in model[:2]] == [(3, 1)] * 2


@scenario
def fully_sharded_data_parallel_of_wrapped_blocks():
    def weights_of(model):
        with FullyShardedDataParallel.summon_full_params(model):
            return [parameter.detach().clone() for parameter in model.parameters()]

    for use_orig_params in (False, True):
        model = blocks(2, strict)
        wrapped = list(model)[:2]
        sharded = FullyShardedDataParallel(
            model,
            auto_wrap_policy=ModuleWrapPolicy({Block}),
            device_id=torch.device("cpu"),
            use_orig_params=use_orig_params,
        )
        assert isinstance(model[0], FullyShardedDataParallel)
        follow_one_process(sharded, blocks(2), weights_of)
        assert [(report(b).runtime_calls, report(b).captures) for b in wrapped] == [(3, 1)] * 2


@contextlib.contextmanager
def collectives():
    """Lists the all-to-alls that reach the process group, whoever makes them."""
    calls = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
        yield calls
    calls += [event.name for event in seen.events() if event.name == "gloo:all_to_all"]


def routed(counts, generator):
    """Tokens, of which `counts[r]` go to the expert on rank r under `mixture`'s router."""
    tokens = torch.randn(sum(counts), WIDTH, generator=generator)
    tokens[:, 0] = torch.tensor([1.0] * counts[0] + [-1.0] * counts[1])
    return tokens[torch.randperm(len(tokens), generator=generator)].requires_grad_()


def mixture(kind=expert_parallel.Mixture):
    model = kind(dist.group.WORLD)
    with torch.no_grad():
        model.router.weight[:, 0] = torch.tensor([9.0, -9.0])
    return model


# For each step, how many tokens each rank sends to each rank. The counts are equal at first, and
# later include 0 and 1.
TRAFFIC = [
    [(3, 3), (3, 3)],
    [(3, 3), (3, 3)],
    [(3, 3), (3, 7)],
    [(5, 2), (4, 9)],
    [(1, 0), (6, 2)],
    [(0, 4), (0, 5)],
    [(0, 0), (2, 3)],
    [(5, 2), (4, 9)],
]


def follow_eager(eager, ours, before_step=lambda step: None):
    """Returns the captures that each step made, on both ranks."""
    wrapper = getattr(ours, "module", ours) if type(ours) is DistributedDataParallel else ours
    captures = []
    for step, traffic in enumerate(TRAFFIC):
        before_step(step)
        results = []
        for model in (eager, ours):
            tokens = routed(traffic[dist.get_rank()], torch.Generator().manual_seed(step))
            model.zero_grad()
            with collectives() as calls:
                output = model(tokens)
                output.square().sum().backward()
            assert calls
            results.append((output, tokens.grad, gradients(model), len(calls)))
        assert_close(results[1], results[0])
        captures.append(report(wrapper).captures - sum(captures))
    both = [None, None]
    dist.all_gather_object(both, captures)
    return both


@scenario
def experts_when_one_rank_captures():
    eager, ours = mixture(), strict(mixture())

    def change_on_one_rank(step):
        if step == 7 and dist.get_rank() == 1:
            eager.expert[1].approximate = ours.expert[1].approximate = "tanh"

    first, second = follow_eager(eager, ours, change_on_one_rank)
    assert any(a and not b for a, b in zip(first, second, strict=True)), (first, second)
    assert (first[7], second[7]) == (0, 1)
    assert report(ours).runtime_calls == len(TRAFFIC) - 1


@scenario
def experts_when_one_rank_cannot_capture():
    eager, ours = mixture(), ORTModule(mixture())

    def obstruct_one_rank(step):
        if dist.get_rank() == 1 and step == 2:
            ours.expert.register_forward_hook(lambda *_: print(end=""))
        if dist.get_rank() == 1 and step == 5:
            ours.expert.register_full_backward_hook(lambda *_: None)

    with warnings.catch_warnings(action="ignore"):
        follow_eager(eager, ours, obstruct_one_rank)
    counts = report(ours)
    expected = (1, 3, 3) if dist.get_rank() else (7, 0, 0)
    whole = counts.runtime_calls + counts.deferred_calls
    assert (whole, counts.piecewise_calls, counts.fallback_calls) == expected, counts


@scenario
def experts_inside_ddp_beside_an_eager_rank():
    """All-reduces and all-to-alls share a group, so both ranks must interleave them alike."""

    def make(wrap):
        torch.manual_seed(0)
        after, before = Block(), Block()
        model = Lambda(
            lambda m, x: m.after(m.mixture(x + 0.01 * m.before(x))),
            before=before,
            mixture=mixture(),
            after=after,
        )
        ignored = [name for name, _ in model.named_parameters() if "expert" in name]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
        return wrap(model)

    eager = DistributedDataParallel(make(lambda model: model), bucket_cap_mb=0.005)
    wrapper = make(strict)
    ours = DistributedDataParallel(wrapper, bucket_cap_mb=0.005)
    if dist.get_rank():
        wrapper.forward = wrapper.module.forward
    follow_eager(eager, ours)
    assert report(wrapper).runtime_calls == (0 if dist.get_rank() else len(TRAFFIC) - 1)


@scenario
def collective_outside_a_function():
    def forward(m, x, keep):
        total = x.detach().sum(0)
        dist.all_reduce(total)
        return (m.block(x) * total)[keep].squeeze() * 2

    eager = Lambda(forward, block=Block())
    ours = ORTModule(copy.deepcopy(eager))
    # On one row, `squeeze` breaks what a trace assumes, and does so after the collective.
    for kept in (3, 2, 1 + dist.get_rank(), 3):
        x = torch.randn(4, WIDTH) + dist.get_rank()
        with warnings.catch_warnings(action="ignore"):
            assert_close(ours(x, torch.arange(4) < kept), eager(x, torch.arange(4) < kept))
    assert report(ours).runtime_calls == 2 + dist.get_rank()


@scenario
def collectives_that_are_captured():
    def forward(m, x):
        parts, first = [torch.empty(2) for _ in range(2)], x[0, :2].clone()
        dist.all_gather(parts, first)
        dist.broadcast(first, 1)
        swapped = torch.empty(2)
        dist.all_to_all_single(swapped, parts[0] + dist.get_rank(), group=dist.group.WORLD)
        with torch.no_grad():
            dist.all_reduce(m.peak.add_(x.max()), dist.ReduceOp.MAX)
        return m.block(x) * (parts[1] @ swapped + first.sum() + m.peak)

    twins = Twins(Lambda(forward, block=Block(), peak=torch.zeros(())))
    for rows in (3, 4, 5 - 4 * dist.get_rank()):
        twins.step(torch.randn(5, WIDTH)[:rows] + dist.get_rank())
    assert twins.report.runtime_calls == 2


@scenario
def collectives_that_are_left_to_python():
    def waits_later(total):
        dist.all_reduce(total, async_op=True).wait()
        return total

    for communicate, cause in (
        (waits_later, "asynchronously"),
        (lambda total: (dist.barrier(), total)[1], "barrier"),
        (lambda total: functional.all_reduce(total, "sum", dist.group.WORLD) + 0, "asynchronous"),
    ):
        forward = lambda m, x, f=communicate: m.block(x) * f(x.sum(0))
        twins = Twins(Lambda(forward, block=Block()), fallback="warn")
        with pytest.warns(UserWarning, match=cause):
            for _ in range(2):
                twins.step(torch.randn(3, WIDTH) + dist.get_rank())
        assert twins.report.piecewise_calls == 2


@scenario
def verify_repeats_no_collective():
    with pytest.warns(UserWarning, match="verify: .* distributed"):
        follow_eager(mixture(), strict(mixture(), DebugOptions(verify=True)))


@scenario
def example_follows_eager():
    expected = expert_parallel.train(expert_parallel.Mixture(dist.group.WORLD), 20)
    actual = expert_parallel.train(strict(expert_parallel.Mixture(dist.group.WORLD)), 20)
    assert actual == pytest.approx(expected, rel=1e-4)


def main(folder, names):
    _heuristics.SECONDS_FOR_PIECES = math.inf
    """A failure ends the run, since the other rank may be waiting in a collective."""
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=90))
    outcomes = {}
    for name in names or SCENARIOS:
        torch.manual_seed(0)
        try:
            SCENARIOS[name]()
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
            raise
        finally:
            Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
