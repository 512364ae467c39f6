"""What ONNX Runtime and ckptscope each say of a model in memory."""

import onnxruntime

from ckptscope.core.tensors import Address
from ckptscope.formats.onnx.checker import examine_graph
from ckptscope.sources.base import Memory


def runtime_refusal(model):
    """Return ONNX Runtime's reason to refuse a model or a file, or None if it loads."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    given = model.SerializeToString() if hasattr(model, "graph") else str(model)
    try:
        onnxruntime.InferenceSession(given, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no narrower base
        return str(error)
    return None


def graph_report(model):
    return examine_graph(Memory(Address("model.onnx"), model.SerializeToString()))
