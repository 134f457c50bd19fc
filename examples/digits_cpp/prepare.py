"""Writes an untrained classifier, digits.onnx, and its data, digits.csv, into a folder.

The images are scikit-learn's copy of the UCI handwritten digits, by E. Alpaydin and C. Kaynak.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from sklearn.datasets import load_digits

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
digits (float[batch, 64] pixels) => (float[batch, 10] logits) {
    scores = Gemm(pixels, w1, b1)
    hidden = Relu(scores)
    logits = Gemm(hidden, w2, b2)
}
"""


def prepare(folder: Path) -> None:
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(MODEL)
    for name, shape in {"w1": (64, 128), "b1": (128,), "w2": (128, 10), "b2": (10,)}.items():
        values = random.uniform(-0.1, 0.1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "digits.onnx")
    pixels, labels = load_digits(return_X_y=True)
    header = ",".join([*(f"pixel{i}" for i in range(64)), "label"])
    table = np.column_stack([pixels / 16, labels])
    np.savetxt(folder / "digits.csv", table, "%g", ",", header=header, comments="")


if __name__ == "__main__":
    prepare(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
