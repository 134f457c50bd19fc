"""Joins forward, backward, evaluation and the weights into one file."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import helper
from torch import nn

from .. import _C
from .. import _torch_private as private
from .._capture.arguments import Arguments
from .._differentiate import differentiate
from .._dlpack import materialized
from .._element_types import ONNX_TYPES
from .._errors import CaptureError
from .forward import Forward, capture_forward

_FORMAT_VERSION = "1"


def export(module: nn.Module, path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        model, tensors = _training_model(module, Arguments(args, kwargs))
    except CaptureError as error:
        raise RuntimeError(f"the module cannot be exported, because {error}") from error
    contents = {name: materialized(tensor.cpu()) for name, tensor in tensors.items()}
    _C.write_model(model.SerializeToString(), contents, path)


def _training_model(
    module: nn.Module, arguments: Arguments
) -> tuple[onnx.ModelProto, dict[str, torch.Tensor]]:
    """The model, in which the weights are still inputs, and the values of those weights."""
    names: dict[int, str] = {}
    state, aliases = {}, {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor) or tensor.dtype not in ONNX_TYPES:
            raise CaptureError(f"its state_dict's {name} is not a tensor that the runtime can hold")
        if names.setdefault(id(tensor), name) == name:
            state[name] = tensor
        else:
            aliases[name] = names[id(tensor)]
    with torch.enable_grad():
        training = capture_forward(module, arguments, names)
    with torch.no_grad(), _evaluating(module):
        evaluation = capture_forward(module, arguments, names)
    if not training.seeded:
        raise CaptureError("no result depends on a tensor that requires a gradient")
    differentiated = [n for n in training.differentiated if n in state or n not in training.held]
    _check_independent({name: state[name] for name in differentiated if name in state})
    tensors = state | training.held | evaluation.held

    data = len(training.model.graph.input)
    training.model.graph.input.extend(
        helper.make_tensor_value_info(name, ONNX_TYPES[tensor.dtype], tensor.shape)
        for name, tensor in tensors.items()
    )
    model = differentiate(training.model, differentiated, training.seeded)
    for info, name in zip(
        model.graph.output[len(training.results) :], training.updates, strict=False
    ):
        info.type.CopyFrom(model.graph.input[data + list(tensors).index(name)].type)
    model.functions.append(_as_function(evaluation))
    manifest = {
        "seeded": training.seeded,
        "differentiated": differentiated,
        "updates": training.updates,
        "state": list(state),
        "aliases": aliases,
    }
    helper.set_model_props(
        model, {"ortt.format_version": _FORMAT_VERSION, "ortt.manifest": json.dumps(manifest)}
    )
    return model, tensors


def _check_independent(parameters: dict[str, torch.Tensor]) -> None:
    owners: dict[int, str] = {}
    for name, tensor in parameters.items():
        if private.has_gradient_hooks(tensor):
            raise CaptureError(f"{name} has a gradient hook")
        if tensor.numel() and owners.setdefault(tensor.data_ptr(), name) != name:
            raise CaptureError(f"{owners[tensor.data_ptr()]} and {name} share their memory")


@contextlib.contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    modes = [(member, member.training) for member in module.modules()]
    try:
        module.eval()
        yield
    finally:
        module.train(modes[0][1])
        for member, mode in modes:
            member.training = mode


def _as_function(forward: Forward) -> onnx.FunctionProto:
    """The evaluation graph as a function.

    It reads the model's inputs and weights by name, and shares no other name with the model.
    """
    graph = forward.model.graph
    shared = [*(value.name for value in graph.input), *forward.held]
    kept = {"", *shared, *forward.results}
    nodes = [
        helper.make_node("Constant", [], [tensor.name], value=tensor)
        for tensor in graph.initializer
    ]
    nodes += graph.node
    for node in nodes:
        for names in (node.input, node.output):
            names[:] = [name if name in kept else f"evaluate/{name}" for name in names]
    return helper.make_function(
        "ortt.model", "Evaluate", shared, forward.results, nodes, forward.model.opset_import
    )
