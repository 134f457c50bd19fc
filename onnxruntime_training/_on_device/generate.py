"""Turns a model into a training model, an eval model, an optimizer model and a checkpoint."""

import enum
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx
from onnx import TensorProto, helper, numpy_helper

from .. import _C
from .._environment import ENVIRONMENT
from .checkpoint import PathLike

_LOSS = "onnx::loss"
_MICROSOFT = "com.microsoft"


class LossType(enum.Enum):
    MSELoss = 1
    CrossEntropyLoss = 2
    BCEWithLogitsLoss = 3
    L1Loss = 4


_LOSS_NAMES = {
    LossType.MSELoss: "mse",
    LossType.CrossEntropyLoss: "cross-entropy",
    LossType.BCEWithLogitsLoss: "bce-with-logits",
    LossType.L1Loss: "l1",
}


class OptimType(enum.Enum):
    AdamW = 1
    SGD = 2


def generate_artifacts(
    model: onnx.ModelProto | PathLike,
    requires_grad: Iterable[str] | None = None,
    frozen_params: Iterable[str] | None = None,
    loss: LossType | None = None,
    optimizer: OptimType | None = None,
    artifact_directory: PathLike | None = None,
    prefix: str = "",
    ort_format: bool = False,
    custom_op_library: PathLike | None = None,
    additional_output_names: Iterable[str] | None = None,
    nominal_checkpoint: bool = False,
    loss_input_names: Sequence[str] | None = None,
) -> None:
    """Writes `training_model.onnx`, `eval_model.onnx`, `checkpoint` and `optimizer_model.onnx`.

    Args:
        model: The model, or its path.
        requires_grad: The initializers to train.
        frozen_params: Other initializers to keep in the checkpoint. The rest stay in the models.
        loss: Cross-entropy adds the input "labels", and the others "target". Without one, the
            model's first output is the loss.
        optimizer: Without one, there is no optimizer model.
        artifact_directory: By default, the working directory.
        prefix: Goes before each file's name.
        ort_format: Not supported.
        custom_op_library: Not supported.
        additional_output_names: Values that each step returns after the loss.
        nominal_checkpoint: Also writes `nominal_checkpoint`, which holds names only.
        loss_input_names: The prediction, and optionally the name of the labels or the target.
    """
    if ort_format or custom_op_library is not None:
        raise NotImplementedError("ort_format and custom_op_library are not supported")
    if not isinstance(loss, LossType | None):
        raise RuntimeError(f"loss must be a LossType or None, not {loss!r}")
    if not isinstance(optimizer, OptimType | None):
        raise TypeError(f"optimizer must be an OptimType or None, not {optimizer!r}")
    trainable, frozen = set(requires_grad or ()), set(frozen_params or ())
    if trainable & frozen:
        raise RuntimeError(f"{sorted(trainable & frozen)} cannot be both trainable and frozen")

    forward = _copy_of(model)
    _choose_outputs(forward, loss, loss_input_names, list(additional_output_names or ()))
    parameters = _lift_parameters(forward.graph, trainable, frozen)
    models = {
        "training_model.onnx": _with_buffers(forward, trainable).SerializeToString(),
        "eval_model.onnx": _C.in_evaluation_mode(forward.SerializeToString()),
    }
    if optimizer is not None:
        models["optimizer_model.onnx"] = _optimizer_model(optimizer).SerializeToString()

    folder = Path(artifact_directory or ".")
    folder.mkdir(parents=True, exist_ok=True)
    # The files move into the folder only after a session has loaded them without an error.
    with tempfile.TemporaryDirectory(dir=folder) as name:
        drafts = Path(name)
        for file, contents in models.items():
            (drafts / file).write_bytes(contents)
        state = _state(parameters, trainable, is_nominal=False)
        _C.TrainingSession(state, drafts / "training_model.onnx", drafts / "eval_model.onnx", 1)
        state.save(drafts / "checkpoint", False)
        if nominal_checkpoint:
            _state(parameters, trainable, is_nominal=True).save(
                drafts / "nominal_checkpoint", False
            )
        for draft in drafts.iterdir():
            draft.replace(folder / (prefix + draft.name))


def _copy_of(model: onnx.ModelProto | PathLike) -> onnx.ModelProto:
    if isinstance(model, str | os.PathLike):
        return onnx.load(model)
    if not isinstance(model, onnx.ModelProto):
        raise RuntimeError(f"model must be a ModelProto or a path, not a {type(model).__name__}")
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def _choose_outputs(
    model: onnx.ModelProto, loss: LossType | None, reads: Sequence[str] | None, extra: list[str]
) -> None:
    graph = model.graph
    known = {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}
    if not {*extra, *(reads or ())[:1]} <= known.keys():
        inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
        known = {value.name: value for value in inferred} | known
    if loss is not None and not reads and len(graph.output) > 1:
        raise RuntimeError("the model has several outputs: choose with loss_input_names")
    reads = reads or [output.name for output in graph.output]
    for name in (reads[0], *extra):
        if name not in known:
            raise RuntimeError(f"the model has no value named {name!r}")
    outputs = list(graph.output)
    if loss is not None:
        if len(reads) > 2:
            raise RuntimeError(f"the loss cannot read all of {list(reads)}: pass loss_input_names")
        prediction = known[reads[0]]
        default = "labels" if loss is LossType.CrossEntropyLoss else "target"
        target = reads[1] if len(reads) > 1 else default
        if target not in known:
            graph.input.append(_target_info(target, prediction, loss))
        graph.node.extend(_loss_nodes(loss, prediction.name, target))
        outputs = [helper.make_tensor_value_info(_LOSS, prediction.type.tensor_type.elem_type, [])]
    chosen = {
        value.name: value.SerializeToString()
        for value in (*outputs, *map(known.__getitem__, extra))
    }
    del graph.output[:]
    graph.output.extend(map(onnx.ValueInfoProto.FromString, chosen.values()))


def _target_info(name: str, prediction: onnx.ValueInfoProto, loss: LossType) -> onnx.ValueInfoProto:
    info = onnx.ValueInfoProto(name=name, type=prediction.type)
    if loss is LossType.CrossEntropyLoss:
        info.type.tensor_type.elem_type = TensorProto.INT64
        if len(info.type.tensor_type.shape.dim) > 1:
            del info.type.tensor_type.shape.dim[1]  # ONNX's loss has the classes on this axis.
    return info


def _loss_nodes(loss: LossType, prediction: str, target: str) -> list[onnx.NodeProto]:
    """The runtime's nodes for this loss, renamed to read these two values and to write the loss."""
    graph = onnx.load_from_string(_C.loss_model(_LOSS_NAMES[loss], ENVIRONMENT)).graph
    names = {node.output[0]: f"{_LOSS}::{index}" for index, node in enumerate(graph.node)}
    names |= {
        graph.input[0].name: prediction,
        graph.input[1].name: target,
        graph.output[0].name: _LOSS,
    }
    for node in graph.node:
        node.ClearField("name")
        node.input[:] = [names[name] for name in node.input]
        node.output[:] = [names[name] for name in node.output]
    return list(graph.node)


def _lift_parameters(
    graph: onnx.GraphProto, trainable: set[str], frozen: set[str]
) -> list[TensorProto]:
    """Turns the named initializers into the graph's last inputs, and returns their values."""
    names = trainable | frozen
    if unknown := names - {tensor.name for tensor in graph.initializer}:
        raise RuntimeError(f"the model has no initializers named {sorted(unknown)}")
    if not trainable:
        raise RuntimeError("requires_grad must name at least one initializer")
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in names:
            del graph.input[index]
    places = [index for index, tensor in enumerate(graph.initializer) if tensor.name in names]
    parameters = [graph.initializer.pop(index) for index in reversed(places)][::-1]
    graph.input.extend(
        helper.make_tensor_value_info(p.name, p.data_type, p.dims) for p in parameters
    )
    return parameters


def _with_buffers(model: onnx.ModelProto, trainable: set[str]) -> onnx.ModelProto:
    """Adds upstream's inputs for accumulated gradients, which tell a session what is trained.

    There is no backward pass in the file: the runtime makes one when it loads the model.
    """
    training = _copy_of(model)
    training.graph.input.extend(
        onnx.ValueInfoProto(name=f"{value.name}_grad.accumulation.buffer", type=value.type)
        for value in model.graph.input
        if value.name in trainable
    )
    training.graph.input.append(
        helper.make_tensor_value_info("lazy_reset_grad", TensorProto.BOOL, [1])
    )
    return training


def _optimizer_model(kind: OptimType) -> onnx.ModelProto:
    lists = ["params", "gradients", "first_order_moments"]
    if kind is OptimType.AdamW:
        lists.append("second_order_moments")
        node = helper.make_node(
            "AdamWOptimizer",
            ["learning_rate", "step", *lists],
            ["updated"],
            domain=_MICROSOFT,
            adam_mode=1,
            epsilon=1e-6,
            weight_decay=0.0,
        )
    else:
        node = helper.make_node(
            "SGDOptimizerV2", ["learning_rate", *lists[:2]], ["updated"], domain=_MICROSOFT
        )
    inputs = [
        helper.make_tensor_value_info("learning_rate", TensorProto.FLOAT, [1]),
        helper.make_tensor_value_info("step", TensorProto.INT64, [1]),
        *(helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None) for name in lists),
    ]
    output = helper.make_tensor_value_info("updated", TensorProto.BOOL, [1])
    imports = [helper.make_opsetid(_MICROSOFT, 1), helper.make_opsetid("", 17)]
    graph = helper.make_graph([node], "optimizer", inputs, [output])
    return helper.make_model(graph, ir_version=8, opset_imports=imports)


def _state(
    parameters: list[TensorProto], trainable: set[str], *, is_nominal: bool
) -> _C.CheckpointState:
    state = _C.CheckpointState()
    for tensor in parameters:
        value = None if is_nominal else numpy_helper.to_array(tensor)
        state.add_parameter(tensor.name, value, tensor.name in trainable)
    return state
