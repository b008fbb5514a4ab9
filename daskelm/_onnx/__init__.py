"""A fitted model as an ONNX graph. Each module restates one step of prediction, in float64."""
