"""Registering our schemas leaves the rest of the onnx package working."""

import subprocess
import sys


def test_reference_evaluator_imports_afterwards():
    script = """
import onnxruntime_training
onnxruntime_training.register_schemas()
from onnx.reference.op_run import OpRun
from onnx import defs
print(defs.has("Dropout", "ortt"))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
