"""Gradients of ONNX models."""

from collections.abc import Iterable

import onnx

from ._environment import ENVIRONMENT


def differentiate(
    model: onnx.ModelProto,
    wrt: Iterable[str],
    outputs: Iterable[str] | None = None,
    *,
    portable: bool = False,
) -> onnx.ModelProto:
    """Returns `model` with its backward pass appended.

    The result takes the model's inputs, then `<y>_grad` for each of `outputs` (by default, every
    float output). It gives the model's outputs, then `<x>_grad` for each of `wrt`, which names
    inputs or initializers. It may use operators of the `ortt` domain, unless it is `portable`.
    It can be differentiated in turn.

    Raises:
        NotImplementedError: Lists every operator that lacks a kernel or a needed gradient.
    """
    if isinstance(wrt, str) or isinstance(outputs, str):
        raise TypeError("wrt and outputs are lists of names, not single names")
    seeded = None if outputs is None else list(outputs)
    return onnx.load_from_string(
        ENVIRONMENT.differentiate(model.SerializeToString(), list(wrt), seeded, bool(portable))
    )
