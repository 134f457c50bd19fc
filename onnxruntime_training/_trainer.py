"""The C++ Trainer, on NumPy arrays."""

import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import onnx
from numpy.typing import ArrayLike, NDArray

from . import _C
from ._environment import ENVIRONMENT, checked

_Path: TypeAlias = str | os.PathLike[str]
_Model: TypeAlias = onnx.ModelProto | bytes | _Path
_Batch: TypeAlias = Mapping[str, ArrayLike]
_Arrays: TypeAlias = dict[str, NDArray[Any]]
# These are in the order of the C++ enumerations.
_BatchNorm: TypeAlias = Literal["as-exported", "frozen", "live"]
_Decay: TypeAlias = Literal["none", "linear", "cosine"]
_Pooling: TypeAlias = Literal["mean", "first", "last", "none"]
_Precision: TypeAlias = Literal["float32", "tf32", "bfloat16"]


def _choice(name: str, given: str, choices: Sequence[str]) -> int:
    if given not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {given!r}")
    return choices.index(given)


def _source(model: _Model) -> bytes | _Path:
    if not isinstance(model, onnx.ModelProto | bytes | str | os.PathLike):
        raise TypeError(f"expected a ModelProto, bytes or a path, not a {type(model).__name__}")
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


class Trainer:
    """Trains an ONNX model. A batch maps each of `inputs` to an array.

    Args:
        model: A path, a `ModelProto` or its bytes.
        loss: "output" if the model's output is the loss; "cross-entropy", which adds the input
            "labels"; "mse", "l1" or "bce-with-logits", which add "target"; "next-token", whose
            unshifted "labels" are by default the model's own tokens; or another model.
            Its weights are named "loss/NAME", and train only by patterns that begin with "loss/".
        output: The output that the loss reads. By default, the first.
        trainable: Names or shell patterns. By default, all the float weights.
        frozen: Names or patterns of weights to leave out of `trainable`.
        batch_norm: Whether training uses the running statistics, or each batch's.
        optimizer: "adamw", with `betas` and `epsilon`, or "sgd", with `momentum`.
        weight_decay: By default, 0.01 for AdamW and 0 for SGD.
        warmup_steps: The rate rises from 0 over these updates.
        decay: How the rate then falls to 0 at `total_steps`.
        accumulation: An update takes the mean gradient of this many batches.
        max_gradient_norm: Clips the norm of all the gradients together.
        seed: For dropout and other random operators.
        threads: By default, OpenMP's number.
        memory_budget: The bytes that a step may take beyond the weights, the optimizer's state and
            the batch. Saved tensors are recomputed until it fits.
        providers: Names in order of preference, from "cuda", "opencl" and "cpu". The weights and
            the optimizer's state stay on the device. The CPU runs the nodes that it cannot.
        head: Replaces the last linear layer, or adds one, with this many outputs. Its scores
            become the only output, and the default loss is cross-entropy.
        pooling: How the head gets one row from an example's tokens. "none" scores each token.
        lora: Adds adapters of this rank to linear layers. Only they and the head then train, with
            any weights that `trainable` names.
        lora_targets: Shell patterns, or parts of names such as "q_proj". By default, all linear
            layers but the last.
        precision: "tf32" lets CUDA multiply in TF32. "bfloat16" trains as under `torch.autocast`,
            and evaluates in float32. Weights, checkpoints and exports stay float32.

    Warns:
        UserWarning: If a gradient stops on its way to a weight, or if what trains was guessed.

    Raises:
        NotImplementedError: Lists every operator that lacks a kernel or a needed gradient.
        RuntimeError: For any other fault in a model, a batch or a file. The trainer is then
            left as it was.
    """

    def __init__(
        self,
        model: _Model,
        *,
        loss: _Model = "output",
        output: str | None = None,
        trainable: Sequence[str] | None = None,
        frozen: Sequence[str] = (),
        batch_norm: _BatchNorm = "as-exported",
        optimizer: Literal["adamw", "sgd"] = "adamw",
        learning_rate: float = 1e-3,
        weight_decay: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        momentum: float = 0.0,
        warmup_steps: int = 0,
        decay: _Decay = "none",
        total_steps: int = 0,
        accumulation: int = 1,
        max_gradient_norm: float | None = None,
        seed: int = 0,
        threads: int | None = None,
        memory_budget: int | None = None,
        providers: Sequence[str] | None = None,
        head: int | None = None,
        pooling: _Pooling = "mean",
        lora: int | None = None,
        lora_targets: Sequence[str] | None = None,
        precision: _Precision = "float32",
    ) -> None:
        if isinstance(trainable, str) or isinstance(frozen, str):
            raise TypeError("trainable and frozen are lists of names, not single names")
        _choice("optimizer", optimizer, ("adamw", "sgd"))
        if momentum and optimizer != "sgd":
            raise ValueError('momentum is for optimizer="sgd"')
        if isinstance(loss, str) and loss.endswith(".onnx"):
            loss = Path(loss)
        options = {
            "loss": _source(loss),
            "output": output,
            "trainable": None if trainable is None else list(trainable),
            "frozen": list(frozen),
            "batch_norm": _choice("batch_norm", batch_norm, get_args(_BatchNorm)),
            "optimizer": optimizer,
            "weight_decay": weight_decay,
            "betas": betas,
            "epsilon": epsilon,
            "momentum": momentum,
            "accumulation": accumulation,
            "max_gradient_norm": max_gradient_norm,
            "seed": seed,
            "threads": threads,
            "memory_budget": memory_budget,
            "providers": checked(providers),
            "head": head,
            "pooling": _choice("pooling", pooling, get_args(_Pooling)),
            "lora": lora,
            "lora_targets": [lora_targets] if isinstance(lora_targets, str) else lora_targets,
            "precision": _choice("precision", precision, get_args(_Precision)),
        }
        self._inner = _C.Trainer(_source(model), options, ENVIRONMENT)
        for sentence in self._inner.warnings():
            warnings.warn(sentence, stacklevel=2)
        self._lock = threading.Lock()
        self.set_schedule(learning_rate, warmup_steps, decay, total_steps)

    @property
    def inputs(self) -> list[str]:
        """The model's inputs, and then the loss's. A language model's batch may leave some out."""
        return self._inner.inputs()

    @property
    def trainable(self) -> list[str]:
        return self._inner.trainable()

    @property
    def steps(self) -> int:
        """How many updates have been made."""
        return self._inner.updates()

    @property
    def learning_rate(self) -> float:
        """The rate that the next update will use."""
        return self._inner.learning_rate()

    def set_schedule(
        self,
        learning_rate: float,
        warmup_steps: int = 0,
        decay: _Decay = "none",
        total_steps: int = 0,
    ) -> None:
        kind = _choice("decay", decay, get_args(_Decay))
        with self._lock:
            self._inner.set_schedule(learning_rate, warmup_steps, kind, total_steps)

    def step(self, batch: _Batch) -> float:
        """Returns the batch's loss, and updates the weights on every `accumulation`-th call."""
        with self._lock:
            return self._inner.step(dict(batch))

    def gradients(self, batch: _Batch) -> _Arrays:
        """The gradients that `step` would use, before clipping, in the weights' own types.

        It changes nothing.
        """
        with self._lock:
            return self._inner.gradients(dict(batch))

    def evaluate(self, batch: _Batch) -> tuple[float, _Arrays]:
        """The loss and the outputs, without dropout and with running batch-norm statistics."""
        with self._lock:
            return self._inner.evaluate(dict(batch))

    def predict(self, inputs: _Batch) -> _Arrays:
        """The outputs as `evaluate` gives them, from the model's inputs alone."""
        with self._lock:
            return self._inner.predict(dict(inputs))

    def weights(self) -> _Arrays:
        """Copies of all the weights, frozen ones and statistics included."""
        with self._lock:
            return self._inner.weights()

    def set_weights(self, weights: _Batch) -> None:
        """Sets the weights that are given. If any of them does not fit, none is set."""
        with self._lock:
            self._inner.set_weights(dict(weights))

    def save(self, path: _Path, notes: Mapping[str, str] | None = None) -> None:
        """Writes a checkpoint, atomically."""
        with self._lock:
            self._inner.save(path, dict(notes or {}))

    def load(self, path: _Path) -> dict[str, str]:
        """Restores a checkpoint, schedule and random state included, and returns its notes."""
        with self._lock:
            return self._inner.load(path)

    def export_weights(self, path: _Path) -> None:
        """Writes safetensors. For a model from `ORTModule.export`, that is its `state_dict`.

        With adapters, the file has only what was trained.
        """
        with self._lock:
            self._inner.export_weights(path)

    def export_model(self, path: _Path, *, merge: bool = True) -> None:
        """Writes the model with its present weights, for inference in any ONNX runtime.

        With `merge`, adapters are added to the weights that are neither quantised nor shared.
        """
        with self._lock:
            self._inner.export_model(path, merge)
