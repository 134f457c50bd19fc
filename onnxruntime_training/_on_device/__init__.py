"""The Python side of onnxruntime-training's on-device API."""
