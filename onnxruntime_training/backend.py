"""ONNX's backend interface, which runs a model forwards on NumPy arrays."""

from collections import abc as _abc
from typing import Any as _Any

import numpy as _np
import onnx as _onnx
from onnx.backend import base as _base

from . import _C, _arrays
from ._environment import with_providers as _with_providers

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _as_array(value: _Any) -> _arrays.Array:
    if isinstance(value, _onnx.TensorProto):
        return _onnx.numpy_helper.to_array(value)
    return _np.asarray(value)


class _Prepared(_base.BackendRep):
    def __init__(self, model: _onnx.ModelProto, environment: _C.Environment) -> None:
        self._evaluator = _C.Evaluator(model.SerializeToString(), environment)
        constants = {tensor.name for tensor in model.graph.initializer}
        self._inputs = [value.name for value in model.graph.input if value.name not in constants]
        self._outputs = _base.namedtupledict("Outputs", [v.name for v in model.graph.output])

    def run(self, inputs: _Any, **kwargs: _Any) -> tuple[_Any, ...]:
        """Takes a list in the model's order, a dict by name, or one array."""
        if isinstance(inputs, _abc.Mapping):
            if set(inputs) != set(self._inputs):
                raise ValueError(f"the model takes the inputs {self._inputs}, not {list(inputs)}")
            inputs = [inputs[name] for name in self._inputs]
        elif isinstance(inputs, _np.ndarray):
            inputs = [inputs]
        given = [_arrays.to_plain(_as_array(value)) for value in inputs]
        results = self._evaluator.run(given)
        return self._outputs(*map(_arrays.from_plain, results))


def supports_device(device: str) -> bool:
    """Whether this machine has the device, "CPU" or "CUDA"."""
    try:
        _with_providers(_providers_of(device))
    except NotImplementedError:
        return False
    return True


def _providers_of(device: str) -> list[str]:
    if device not in ("CUDA", "CUDA:0") and device.partition(":")[0] != "CPU":
        raise NotImplementedError(f"no provider serves the device {device}")
    return [device.partition(":")[0].lower()]


def prepare(
    model: _onnx.ModelProto,
    device: str = "CPU",
    providers: _abc.Sequence[str] | None = None,
    **kwargs: _Any,
) -> _base.BackendRep:
    """Compiles `model` for inputs of any shape.

    `providers` are names in order of preference, from "cuda", "opencl" and "cpu". By default they
    follow `device`.

    Raises:
        NotImplementedError: Names the operators, types or providers that the runtime lacks.
    """
    default = _providers_of(device)
    return _Prepared(model, _with_providers(default if providers is None else providers))


def is_compatible(model: _onnx.ModelProto, device: str = "CPU", **kwargs: _Any) -> bool:
    try:
        prepare(model, device, **kwargs)
    except NotImplementedError:
        return False
    return True


def run_model(
    model: _onnx.ModelProto, inputs: _Any, device: str = "CPU", **kwargs: _Any
) -> tuple[_Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: _onnx.NodeProto,
    inputs: _abc.Sequence[_Any],
    device: str = "CPU",
    outputs_info: _Any = None,
    opset_version: int = _C.OPSET,
    **kwargs: _Any,
) -> tuple[_Any, ...]:
    """`inputs` has an array for each input that the node names."""
    helper = _onnx.helper
    arrays = dict(zip(filter(None, node.input), map(_as_array, inputs), strict=True))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in arrays.items()
    ]
    outputs = [_onnx.ValueInfoProto(name=name) for name in node.output if name]
    graph = helper.make_graph([node], "node", declared, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset_version)])
    return run_model(model, arrays, device, **kwargs)
