"""The rest of the process goes on as if forward ran in eager: its threads, signals and settings."""

import concurrent.futures
import logging
import pickle
import random
import signal
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from harness import Lambda, Twins, stateless, strict, variable

from onnxruntime_training import ORTModule, report
from onnxruntime_training._capture.recorder import Recorder


@pytest.fixture
def in_each_traced_operator(monkeypatch):
    def install(action):
        usual = Recorder._on_operator
        monkeypatch.setattr(Recorder, "_on_operator", lambda *args: (action(), usual(*args))[1])

    return install


def on_another_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "forward", [lambda x: x.sin() * 2, lambda x: x * 2 if torch.rand(()) < 2 else x]
)
def test_other_threads_keep_their_random_numbers(forward, in_each_traced_operator):
    draw = lambda: drawn.extend([torch.rand(()).item(), np.random.rand(), random.random()])
    drawn = []
    in_each_traced_operator(lambda: on_another_thread(draw))
    strict(stateless(forward))(torch.ones(2))
    assert drawn
    for _ in range(len(drawn)):
        draw()
    assert len(set(drawn)) == len(drawn)


def test_other_threads_are_heard(in_each_traced_operator, capsys):
    logger, records = logging.getLogger("torch.some_part"), []
    logger.addHandler(handler := logging.Handler())
    handler.emit = records.append

    def speak():
        print("progress", file=sys.stderr)
        logger.error("logged")
        warnings.warn_explicit("warned", UserWarning, "part.py", 1, "torch.some_part")
        heard.append(len(caught))

    heard = []
    in_each_traced_operator(lambda: on_another_thread(speak))
    with warnings.catch_warnings(record=True, action="always") as caught:
        strict(stateless(torch.sin))(torch.ones(2))
    logger.removeHandler(handler)
    assert (heard, len(records), "progress" in capsys.readouterr().err) == ([1], 1, True)


@pytest.mark.parametrize("fallback", ["error", "warn"])
def test_threads_lose_no_update_of_a_buffer(fallback):
    def forward(m, x):
        m.count += 1
        return (x @ x.T).tanh().sum()

    module = ORTModule(Lambda(forward, count=torch.tensor(0)), fallback=fallback)
    module(torch.ones(64, 64))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(module, [torch.ones(rows, 64) for rows in (64, 80, 1, 70) * 100]))
    assert module.count == 401
    assert report(module).runtime_calls > 300


def test_threads_lose_no_update_through_wrappers_that_share_a_part():
    norm = torch.nn.BatchNorm1d(64)
    modules = [strict(torch.nn.Sequential(norm, torch.nn.Linear(64, 512))) for _ in range(2)]
    for module in modules:
        module(torch.randn(64, 64))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: modules[n % 2](torch.randn(64 + n % 3, 64)).shape, range(400)))
    assert norm.num_batches_tracked == 402


def test_other_threads_can_pickle_numpys_functions(in_each_traced_operator):
    sent = []
    send = lambda: sent.append(pickle.dumps(np.random.rand))
    in_each_traced_operator(lambda: on_another_thread(send))
    strict(stateless(torch.sin))(torch.ones(2))
    assert pickle.loads(sent[0]) is np.random.rand


def shuffled(generator):
    order = list(range(8))
    generator.shuffle(order)
    return order


@pytest.mark.parametrize("is_global", [True, False])
@pytest.mark.parametrize(
    "draw",
    [
        shuffled,
        lambda g: g.sample(range(8), 8),
        lambda g: g.choices(range(8), k=8),
        lambda g: [g.randrange(8)],
    ],
)
def test_pieces_draw_pythons_random_numbers_on_each_call(draw, is_global):
    torch.compiler.reset()
    generator = random if is_global else random.Random()
    forward = lambda x: x.sin()[draw(generator)] * 2

    def run(module):
        generator.seed(0)
        return [module(torch.arange(8.0)) for _ in range(4)], torch.tensor(generator.random())

    with pytest.warns(UserWarning, match="in pieces"):
        torch.testing.assert_close(run(ORTModule(stateless(forward))), run(forward))


def run_script(text):
    done = subprocess.run([sys.executable, "-c", text], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def test_pieces_leave_the_checks_of_distributions_on():
    printed = run_script("""
import torch, pytest
from onnxruntime_training import ORTModule, report
class Noisy(torch.nn.Module):
    def forward(self, x):
        print(end="")
        return x * 2
module = ORTModule(Noisy())
module(torch.ones(2))
pytest.raises(ValueError, torch.distributions.Normal, 0.0, -1.0)
print(report(module).piecewise_calls)
""")
    assert printed == "1\n"


def test_ctrl_c_at_any_moment_of_a_capture():
    printed = run_script("""
import signal, sys, torch
from onnxruntime_training import ORTModule
from torch.fx.experimental.sym_node import SymNode
signal.signal(signal.SIGINT, signal.default_int_handler)
layer, x = torch.nn.TransformerEncoderLayer(8, 2, 8, 0.0), torch.randn(5, 3, 8)
left, caught = 0, 0
def counting(usual):  # torch's C++ calls these.
    def method(*args):
        global left
        if (left := left - 1) == 0:
            signal.raise_signal(signal.SIGINT)
        return usual(*args)
    return method
for name in ("is_int", "is_bool", "wrap_int", "maybe_as_int", "is_nested_int", "has_hint"):
    setattr(SymNode, name, counting(getattr(SymNode, name)))
for moment in range(1, 600, 15):
    left, module = moment, ORTModule(layer, fallback="error")
    try:
        module(x)
    except KeyboardInterrupt:
        caught += 1
torch.testing.assert_close(module(x), layer(x))
print(caught, signal.getsignal(signal.SIGINT) is signal.default_int_handler)
""")
    assert printed == "40 True\n"


def test_other_handlers_run_after_the_capture(in_each_traced_operator):
    seen = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: seen.append(torch.ones(2).sum().item()))
    in_each_traced_operator(lambda: signal.raise_signal(signal.SIGUSR1))
    try:
        Twins(stateless(torch.sin)).step(variable(3)).step(variable(4))
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert seen == [2]


def test_a_handler_that_raises_does_not_cancel_the_next(in_each_traced_operator):
    seen = []
    handlers = {signal.SIGUSR1: lambda *_: sys.exit(), signal.SIGUSR2: lambda *_: seen.append(1)}
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    in_each_traced_operator(lambda: list(map(signal.raise_signal, handlers)))
    try:
        with pytest.raises(SystemExit):
            strict(stateless(torch.sin))(torch.ones(2))
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    assert seen == [1]
