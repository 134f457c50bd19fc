"""Adam for torch parameters, as one pass in the runtime."""

import collections
import enum
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch

from .. import _C
from ..ortmodule._devices import DeviceContext, is_capturing_cuda_graph

__all__ = ["AdamWMode", "FusedAdam"]

_KEPT_PROGRAMS = 16

_Pairs: TypeAlias = list[tuple[torch.Tensor, torch.Tensor]]  # Parameters, with their gradients.


class AdamWMode(enum.IntEnum):
    ADAM_L2_REGULARIZATION = 0  # The decay is added to the gradient, as in torch.optim.Adam.
    ADAMW_TRANSFORMERS = 1  # It follows the update, and eps comes before bias correction.
    ADAMW_TORCH = 2  # As in torch.optim.AdamW.


_DECAYS = dict(zip(AdamWMode, ("gradient", "after", "before"), strict=True))


class FusedAdam(torch.optim.Optimizer):
    """Adam in one pass over each dense parameter, with onnxruntime-training's arguments.

    As there, each group counts its steps as a whole. The moments of float16 and bfloat16
    parameters are float32. CUDA parameters are updated on torch's current stream, with no wait.

    Args:
        adam_w_mode: How `weight_decay` is applied.
        set_grad_none: Makes `zero_grad` drop the gradients, whatever it is asked.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        adam_w_mode: AdamWMode = AdamWMode.ADAMW_TRANSFORMERS,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        if not (lr >= 0 and eps >= 0 and weight_decay >= 0 and all(0 <= b < 1 for b in betas)):
            raise ValueError("lr, eps and weight_decay must be 0 or more, and betas in [0, 1)")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"bias_correction": bias_correction, "adam_w_mode": int(AdamWMode(adam_w_mode))}
        super().__init__(params, defaults | {"set_grad_none": set_grad_none})

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none or self.defaults["set_grad_none"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch has rounded the moments to their parameters' types.
        saved = [key for group in state_dict["param_groups"] for key in group["params"]]
        ours = [parameter for group in self.param_groups for parameter in group["params"]]
        for key, parameter in zip(saved, ours, strict=True):
            for name, moment in state_dict["state"].get(key, {}).items():
                self.state[parameter][name] = moment.to(
                    parameter.device, _working_type(parameter), copy=True
                )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        groups = [_by_device(group["params"]) for group in self.param_groups]
        with torch.no_grad():
            for group, devices in zip(self.param_groups, groups, strict=True):
                group["step"] = group.get("step", 0) + 1
                for device, pairs in devices.items():
                    self._update(group, DeviceContext(device, None), pairs)
        return loss

    def _update(self, group: dict[str, Any], context: DeviceContext, pairs: _Pairs) -> None:
        parameters = [p for p, _ in pairs]
        # A GPU's kernel converts halves as it goes. The CPU's works in place only on wide types.
        weights = [p if context.is_cuda or p.element_size() >= 4 else p.float() for p in parameters]
        gradients = [g if w is p else g.float() for (p, g), w in zip(pairs, weights, strict=True)]
        states = [self.state[parameter] for parameter in parameters]
        for state, weight in zip(states, weights, strict=True):
            if not state:
                mean = torch.zeros_like(weight, dtype=_working_type(weight))
                state |= {"exp_avg": mean, "exp_avg_sq": torch.zeros_like(mean)}
        means = [state["exp_avg"] for state in states]
        squares = [state["exp_avg_sq"] for state in states]
        results = context.run(
            _program(group, context, weights).step,
            weights,
            gradients,
            means,
            squares,
            float(group["lr"]),
            group["step"],
            torch.get_num_threads(),
        )
        # A result that was not written in place may be in another tensor's memory, so all such
        # results are cloned before any is copied back.
        moved = [
            (tensor, result.clone())
            for tensor, result in zip([*weights, *means, *squares], results, strict=True)
            if result is not None
        ]
        for tensor, value in moved:
            tensor.copy_(value)
        for parameter, weight in zip(parameters, weights, strict=True):
            if weight is not parameter:
                parameter.copy_(weight)
        torch.autograd.graph.increment_version(parameters)


def _by_device(parameters: list[torch.Tensor]) -> dict[torch.device, _Pairs]:
    """The parameters that have gradients. Raises if any of them cannot be updated."""
    devices: dict[torch.device, _Pairs] = collections.defaultdict(list)
    # Each attribute of a tensor is read once, since that is much of a step's cost in Python.
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if not parameter.is_floating_point() or gradient.is_sparse:
            raise RuntimeError("FusedAdam takes dense, real parameters")
        devices[parameter.device].append((parameter, gradient))
    for device in devices:
        if device.type not in ("cpu", "cuda"):
            raise RuntimeError(f"FusedAdam takes parameters on the CPU or CUDA, not on {device}")
        if device.type == "cuda" and is_capturing_cuda_graph():
            raise RuntimeError(
                "a CUDA graph cannot capture FusedAdam's step, since each replay would have the "
                "same step count and learning rate"
            )
    return devices


def _working_type(parameter: torch.Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


_PROGRAMS: collections.OrderedDict[object, _C.Adam] = collections.OrderedDict()


def _program(group: dict[str, Any], context: DeviceContext, weights: list[torch.Tensor]) -> _C.Adam:
    beta1, beta2 = map(float, group["betas"])
    decay = _DECAYS[group["adam_w_mode"]]
    corrects_bias = bool(group["bias_correction"])
    settings = beta1, beta2, group["eps"], group["weight_decay"], decay, corrects_bias
    key = (settings, context.device, *[weight.dtype for weight in weights])
    program = _PROGRAMS.pop(key, None) or _C.Adam(weights, *settings, context.environment())
    _PROGRAMS[key] = program
    if len(_PROGRAMS) > _KEPT_PROGRAMS:
        _PROGRAMS.popitem(last=False)
    return program
