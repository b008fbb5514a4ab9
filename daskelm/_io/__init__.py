"""Files: data in, predictions out, saved models, ONNX and reports."""
