"""A memory budget changes what is saved, and nothing that can be seen."""

import copy
import re

import pytest
import torch
from exports import cnn, export
from harness import around, observe_step, strict, variable
from torch import nn

from onnxruntime_training import Trainer


def transformer():
    layers = [
        nn.TransformerEncoderLayer(32, 2, 128, 0.2, "gelu", batch_first=True) for _ in range(6)
    ]
    return nn.Sequential(*layers), variable(6, 50, 32)


def convolutional():
    blocks = [
        nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU())
        for _ in range(36)
    ]
    return nn.Sequential(*blocks), variable(4, 4, 48, 48)


def least_of(action):
    with pytest.raises(RuntimeError, match="does not fit the memory budget of 1 bytes") as error:
        action()
    return int(re.search(r"can take is (\d+) bytes", str(error.value))[1])


def step(module, x, **options):
    """What the step gives, and the bytes that forward has saved."""
    saved = {}

    def note(tensor):
        saved[tensor.data_ptr()] = tensor.nbytes
        return tensor

    torch.manual_seed(3)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return observe_step(strict(copy.deepcopy(module), **options), [x], {}), sum(saved.values())


@pytest.mark.parametrize("make", [transformer, convolutional])
def test_same_results_from_less_memory(make):
    module, x = make()
    least = least_of(lambda: strict(module, memory_budget=1)(x))
    expected, plain = step(module, x)
    sizes = []
    for budget in (least, (least + plain) // 2, 10 * plain):
        actual, size = step(module, x, memory_budget=budget)
        torch.testing.assert_close(actual, expected)
        assert size < budget
        sizes.append(size)
    assert sizes[0] < sizes[1] < sizes[2] == plain
    assert least < 0.7 * plain


def test_each_shape_gets_a_form_that_fits():
    module, x = transformer()
    ours = strict(module.eval(), memory_budget=least_of(lambda: strict(module, memory_budget=1)(x)))
    for rows in (2, 6, 5):
        torch.testing.assert_close(
            *(observe_step(m, [x[:rows]], {})["input gradients"] for m in (ours, module))
        )
    with pytest.raises(RuntimeError, match="does not fit"):
        ours(x.repeat(2, 1, 1))
    with torch.no_grad():
        assert len(ours(x.repeat(2, 1, 1))) == 12


def test_budget_that_cannot_be_planned_is_refused():
    with pytest.raises(RuntimeError, match="memory budget cannot be kept"):
        strict(around(torch.digamma), memory_budget=10**9)(variable(3, 4))


def test_trainer(tmp_path):
    x = torch.randn(16, 3, 32, 32)
    path = export(nn.Sequential(cnn(), nn.Dropout(0.3)), x, tmp_path / "model.onnx", training=True)
    batch = {"x": x, "target": torch.zeros(16, 3)}
    least = least_of(lambda: Trainer(path, loss="mse", memory_budget=1).step(batch))
    tight, plain = (Trainer(path, loss="mse", memory_budget=budget) for budget in (least, None))
    torch.testing.assert_close(tight.gradients(batch), plain.gradients(batch))
