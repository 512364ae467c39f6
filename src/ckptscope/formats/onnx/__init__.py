"""ONNX: one protobuf message, whose weights are passed over."""
