"""State and effects are watched wherever they are kept, or else forward is not captured."""

import array
import collections
import ctypes
import enum
import functools
import hashlib
import importlib.resources
import os
import queue
import random
import sqlite3
import threading
import time
import types

import numpy as np
import pytest
import torch
from harness import Lambda, Twins, stateless, strict, variable
from numpy.random import rand
from torch import nn

from onnxruntime_training import ORTModule, report


def nested(value, depth):
    return types.SimpleNamespace(content=nested(value, depth - 1)) if depth else value


def innermost(box):
    while hasattr(box, "content"):
        box = box.content
    return box


class Private:
    __slots__ = ("__value",)

    def __getitem__(self, _):
        return self.__value

    def __setitem__(self, _, value):
        self.__value = value


def item(make):
    return make, lambda box: box[0], lambda box, value: box.__setitem__(0, value)


def field(make):
    return make, lambda box: box.amount, lambda box, value: setattr(box, "amount", value)


# How to make, read and write each holder of a number.
WATCHED = {
    "UserDict": item(collections.UserDict),
    "UserList": item(lambda: collections.UserList([0])),
    "ChainMap": item(collections.ChainMap),
    "array": item(lambda: array.array("d", [0])),
    "memoryview": item(lambda: memoryview(bytearray(1))),
    "private slot": item(Private),
    "thread-local": field(threading.local),
    "attribute of a tensor": field(lambda: torch.zeros(())),
    "attribute of an Enum's member": field(lambda: enum.Enum("Stage", "EARLY").EARLY),
    "attribute of a number": field(lambda: type("Rate", (float,), {})(1)),
    "array of objects": (
        lambda: np.array([{}]),
        lambda box: box[0]["key"],
        lambda box, value: box[0].update(key=value),
    ),
    "mask of an array": (
        lambda: np.ma.array([1, 2], mask=[False, False]),
        lambda box: int(box.sum()),
        lambda box, value: box.mask.put(0, value % 2),
    ),
    "default of a dict": (
        lambda: (collections.defaultdict(), {2: float, 3: int}),
        lambda box: len(str(box[0].default_factory())),
        lambda box, value: setattr(box[0], "default_factory", box[1][value]),
    ),
    "view of a dict": (
        lambda: (lambda table: (table.values(), table.update))({}),
        lambda box: sum(box[0]),
        lambda box, value: box[1](key=value),
    ),
    "bound method": (
        lambda: (lambda table: (table.get, table.update))({}),
        lambda box: box[0]("key"),
        lambda box, value: box[1](key=value),
    ),
    "Event": (threading.Event, lambda e: e.is_set(), lambda e, n: e.set() if n % 2 else e.clear()),
}


@pytest.mark.parametrize("depth", [0, 2, 9])
@pytest.mark.parametrize("name", WATCHED)
def test_change_takes_effect(name, depth):
    make, read, write = WATCHED[name]
    box = make()
    module = strict(
        Lambda(lambda m, x: x * read(innermost(m.config[0])), config=[nested(box, depth)])
    )
    for rows, value in enumerate((2, 2, 3), 2):
        write(box, value)
        assert module(torch.ones(rows)).tolist() == [read(box)] * rows
    assert report(module).captures == 2


def test_attribute_that_a_parameter_gains():
    twins = Twins(
        Lambda(lambda m, x: m.layer(x) * getattr(m.layer.weight, "gain", 1), layer=nn.Linear(2, 2))
    )
    twins.step(variable(3, 2))
    for module in twins:
        module.layer.weight.gain = 5
    twins.step(variable(4, 2))


def test_function_whose_code_or_defaults_are_replaced():
    def scale(x, by=2, *, shift=0):
        return x * by + shift

    twins = Twins(stateless(scale)).step(variable(3))
    scale.__defaults__ = (3,)
    twins.step(variable(4))
    scale.__kwdefaults__ = {"shift": 1}
    twins.step(variable(4))
    scale.__code__ = (lambda x, by, *, shift: x / by - shift).__code__
    assert twins.step(variable(5)).report.captures == 4


def test_memory_format_of_the_weights():
    twins = Twins(nn.Conv2d(3, 4, 3)).step(variable(2, 3, 5, 5))
    for module in twins:
        module.to(memory_format=torch.channels_last)
    x = variable(3, 3, 5, 5)
    assert twins.step(x).ours(x).stride() == twins.eager(x).stride()


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_buffer_that_becomes_sparse():
    module = ORTModule(Lambda(lambda m, x: m.edges @ x, edges=torch.eye(3)))
    module(torch.ones(3, 2))
    module.module.edges = (2 * torch.eye(3)).to_sparse_csr()
    with pytest.warns(UserWarning, match="sparse"):
        for _ in range(40):
            assert module(torch.ones(3, 4)).tolist() == [[2] * 4] * 3


def test_functions_that_only_compute_are_no_obstacle():
    def forward(x):
        digest = hashlib.md5(os.path.normpath("a/../b").encode()).digest()
        return x * sum(map(abs, filter(None, iter(digest))))

    Twins(stateless(forward)).step(variable(3)).step(variable(4))


def test_torchs_settings():
    forward = lambda x: x * torch.get_num_threads() + torch.are_deterministic_algorithms_enabled()
    twins, threads = Twins(stateless(forward)), torch.get_num_threads()
    try:
        for rows, (count, flag) in enumerate(((1, False), (2, False), (2, True), (2, True)), 2):
            torch.set_num_threads(count)
            torch.use_deterministic_algorithms(flag)
            twins.step(variable(rows))
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(False)
    assert twins.report.captures == 3


def in_file(read):
    return lambda path: path, read, lambda path, value: path.write_text(str(value) * value)


def database(_):
    connection = sqlite3.connect(":memory:")
    return types.SimpleNamespace(run=connection.execute)


UNWATCHED = {
    "read_text": in_file(lambda path: float(path.read_text())),
    "loadtxt": in_file(lambda path: float(np.loadtxt(path))),
    "fromfile": in_file(lambda path: len(np.fromfile(path, np.uint8))),
    "size of a file": in_file(lambda path: os.path.getsize(path)),  # noqa: PTH202
    "torch.load": (lambda path: path, torch.load, lambda path, value: torch.save(value, path)),
    "ctypes": (
        lambda _: ctypes.c_double(),
        lambda box: box.value,
        lambda box, n: setattr(box, "value", n),
    ),
    "database": (
        database,
        lambda box: box.run("pragma user_version").fetchone()[0],
        lambda box, value: box.run(f"pragma user_version = {value}"),
    ),
    "hash": (lambda _: hashlib.md5(), lambda box: box.digest()[0], lambda box, _: box.update(b"a")),
    "lock": (
        lambda _: threading.Lock(),
        lambda box: box.locked(),
        lambda box, value: box.acquire() if value % 2 else box.release(),
    ),
    "partial": (
        lambda path: functools.partial(os.stat, path),
        lambda box: box().st_size,
        lambda box, value: box.args[0].write_text("a" * value),
    ),
    "seed": (lambda _: None, lambda _: torch.initial_seed(), lambda _, n: torch.manual_seed(n)),
    "deep": (
        lambda _: nested({}, 40),
        lambda box: innermost(box)[0],
        lambda box, value: innermost(box).update({0: value}),
    ),
}


@pytest.mark.parametrize("name", UNWATCHED)
def test_state_that_cannot_be_watched_is_declined(name, tmp_path):
    make, read, write = UNWATCHED[name]
    box = make(tmp_path / "number")
    write(box, 1)
    module = Lambda(lambda m, x: x * read(m.box), box=box)
    with pytest.raises(RuntimeError, match=r"forward (calls \w+\(\)|may use self\.box)"):
        strict(module)(torch.ones(2))
    module = ORTModule(module)
    with pytest.warns(UserWarning, match="ORTModule is running"):
        for value in (2, 3):
            write(box, value)
            assert module(torch.ones(value)).tolist() == [read(box)] * value


def test_state_that_forward_never_names_is_no_obstacle():
    config = types.SimpleNamespace(factor=2, connection=sqlite3.connect(":memory:"))
    module = strict(Lambda(lambda m, x: x * m.config.factor, config=config))
    assert module(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize(
    "kind", [list, collections.deque, collections.UserList, queue.Queue, queue.SimpleQueue]
)
def test_stored_method_that_keeps_a_tensor(kind):
    log = kind()
    note, take = (log.put, log.get_nowait) if hasattr(log, "put") else (log.append, log.pop)
    module = ORTModule(Lambda(lambda m, x: (m.note(x.sum()), x * 2)[1], note=note))
    with pytest.warns(UserWarning, match="ORTModule is running"):
        for rows in (2, 3, 4):
            module(torch.ones(rows))
            assert (type(noted := take()), noted) == (torch.Tensor, rows)
    assert not (log.qsize() if hasattr(log, "put") else log)


@pytest.mark.parametrize(
    "effect",
    [
        lambda x: time.sleep(0),
        lambda x: time.process_time(),
        lambda x: rand(),
        lambda x: list(map(random.getrandbits, [8])),
        lambda x: next(iter(random.random, 2)),
        lambda x: list(filter(print, [""])),
        lambda x: list(os.environ),
        lambda x: importlib.resources.read_text("json", "tool.py"),
        lambda x: setattr(x, "tag", x * 2),
        lambda x: torch.set_grad_enabled(False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*_text is deprecated")
def test_other_effects_are_declined_and_leave_no_mark(effect):
    x = torch.ones(2)
    with pytest.raises(RuntimeError, match=r"forward (calls|(may )?draw|changes|leaves|goes)"):
        strict(stateless(lambda x: (effect(x), x * 2)[1]))(x)
    assert (vars(x), torch.is_grad_enabled()) == ({}, True)


@pytest.mark.parametrize("owner", [lambda m: m, lambda m: m.options], ids=["module", "object"])
def test_replaced_dict_of_attributes_is_noticed(owner):
    options = type("Options", (), {})()
    options.scale = 2
    module = Lambda(lambda m, x: x * m.scale * m.options.scale, scale=2, options=options)
    ours = strict(module)
    for scale, x in ((3, variable(4)), (5, variable(6))):
        ours(x)
        owner(module).__dict__ = vars(owner(module)) | {"scale": scale}
        assert torch.equal(ours(x), module(x))
