"""Runs on the counting card: counts the benchmark's workloads, and saves their kernels.

counted_workloads_script.py KERNELS_FILE WORKLOAD...
"""

import json
import sys
from pathlib import Path

import bench_counts
import counting_card
import torch

from onnxruntime_training.ortmodule._devices import DeviceContext

# Shares of eager's peak. bert's float32 gradients alone are 0.65 of it.
MOST_MEMORY = {"bert": 0.75, "llama_lora": 0.6, "gpt2_124m": 0.35, "resnet50": 0.62}


def check(name):
    eager, ours = bench_counts.count(name, 1, autocasts=True)
    assert (ours.stalls, ours.event_waits) == (0, 1), name
    if eager is None:
        assert ours.total_launches < 100, name
        return
    assert ours.total_launches <= 0.6 * eager.total_launches, name
    assert ours.half_operations == ours.operations == eager.operations, name
    assert ours.peak_bytes <= MOST_MEMORY[name] * eager.peak_bytes, name
    if name in ("llama_lora", "gpt2_124m"):  # Their traced masks are causal.
        assert "aten::_scaled_dot_product_flash_attention: kernel" in ours.launches, name


if __name__ == "__main__":
    counting_card.install()
    for name in sys.argv[2:]:
        check(name)
    environment = DeviceContext(torch.device("cuda", 0), None)._own_environment()
    Path(sys.argv[1]).write_text(json.dumps(environment.generated_kernels()))
