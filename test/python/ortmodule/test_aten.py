"""Operators with no lowering rule, which become ATen nodes."""

import pytest
import torch
from harness import Lambda, Twins, around, variable
from torch import nn
from torch.ao import quantization


@torch.library.custom_op("ortt_test::shifted", mutates_args=())
def shifted(x: torch.Tensor, by: float) -> torch.Tensor:
    return x + by


shifted.register_fake(lambda x, by: torch.empty_like(x))


shifted.register_autograd(lambda ctx, grad: (grad * 3, None))


@torch.library.custom_op("ortt_test::tally", mutates_args=["total"])
def tally(total: torch.Tensor, x: torch.Tensor) -> None:
    total += x.sum()


@pytest.mark.parametrize(
    ("apply", "name"),
    [
        (torch.erfc, "aten.erfc.default"),
        (lambda x: x.cummax(0)[0], "aten.cummax.default"),
        (lambda x: x.clone().erfc_(), "aten.erfc_.default"),
        (lambda x: torch.special.i0e(x.T).T, "aten.special_i0e.default"),
        (lambda x: x.kthvalue(x.shape[0] - 1, 0, keepdim=True)[0], "aten.kthvalue.default"),
        (lambda x: x[torch.unique(x.argmax(1) % 2)], "aten._unique2.default"),
        (lambda x: shifted(x, 0.5), "ortt_test.shifted.default"),
    ],
)
def test_operator_with_no_rule_becomes_an_aten_node(apply, name):
    twins = Twins(around(apply)).step(variable(3, 4)).step(variable(6, 4))
    assert twins.report.aten_ops == {name: 1}
    assert twins.report.runtime_calls == 2
    assert name in str(twins.report)


def test_custom_operator_that_changes_a_buffer():
    module = Lambda(
        lambda m, x: (tally(m.total, x.detach()), x + m.total)[1], total=torch.zeros(())
    )
    Twins(module).step(variable(3)).step(variable(3))


def test_complex_pieces_call_back_and_the_rest_stays_native():
    def forward(m, x):
        turned = torch.view_as_complex(m.layer(x).view(-1, 2, 2)) * m.turns
        spectrum = torch.fft.rfft(torch.view_as_real(turned).flatten(1))
        return spectrum, spectrum.abs() + x.half().square()[:, :3], x.bfloat16()

    twins = Twins(
        Lambda(forward, layer=nn.Linear(4, 4), turns=torch.randn(2, dtype=torch.cfloat)),
        rtol=1e-2,
        atol=1e-2,
    )
    twins.step(variable(3, 4)).step(variable(5, 4))
    assert "aten.fft_rfft.default" in twins.report.aten_ops
    assert "aten.linear.default" not in twins.report.aten_ops


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
@pytest.mark.parametrize("engine", ["x86", "qnnpack"])
def test_quantisation_aware_training(engine):
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 3)
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig(engine)
    twins = Twins(quantization.prepare_qat(model), rtol=1e-4, atol=1e-5)
    for rows in (4, 4, 6, 3):
        twins.step(variable(rows, 2, 5, 5))
    assert twins.report.runtime_calls >= 3
    assert not any(buffer.requires_grad for buffer in twins.ours.buffers())
