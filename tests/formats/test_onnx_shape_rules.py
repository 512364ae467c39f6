"""Proves each operator in the checker's `ENFORCED`, by breaking onnx's own examples of it."""

import copy
import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx_oracle import graph_report, runtime_refusal

from ckptscope.formats.onnx.checker import ENFORCED, ENFORCED_IN_PART

IR_VERSION = 11
EXAMPLES_OF_EACH = 3


@pytest.fixture(scope="module")
def examples():
    """onnx's test models of one node, by operator."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    by_operator = defaultdict(list)
    for case in cases:
        if case.model and len(case.model.graph.node) == 1 and case.model.ByteSize() < 100_000:
            by_operator[case.model.graph.node[0].op_type].append(case)
    return by_operator


def resolvable(case):
    """Return an example at the newest opset that ONNX Runtime knows it at, if there is one."""
    model = copy.deepcopy(case.model)
    model.ir_version = IR_VERSION
    graph = model.graph
    # Inference reads axes, sizes and scales only from constants.
    for port, values in list(zip(graph.input, case.data_sets[0][0], strict=False))[1:]:
        if isinstance(values, np.ndarray) and (values.dtype == np.int64 or port.name == "scales"):
            graph.initializer.append(numpy_helper.from_array(values, port.name))
            graph.input.remove(port)
    for _ in range(2):
        # onnx may be an opset ahead. A missing kernel or locale shows only after inference.
        if "is under development" not in (runtime_refusal(model) or ""):
            return model
        model.opset_import[0].version -= 1
    return None


def broken_shapes(shape):
    yield []
    yield shape[:-1]
    yield [*shape, 3]
    for axis in range(len(shape)):
        yield [size + 3 * (at == axis) for at, size in enumerate(shape)]


def mutants(model):
    """Yield copies of a model with one input, constant or attribute changed."""
    for at, port in enumerate(model.graph.input):
        for shape in broken_shapes([dim.dim_value for dim in port.type.tensor_type.shape.dim]):
            mutant = copy.deepcopy(model)
            changed = onnx.helper.make_tensor_type_proto(port.type.tensor_type.elem_type, shape)
            mutant.graph.input[at].type.CopyFrom(changed)
            yield mutant
    for at, tensor in enumerate(model.graph.initializer):
        values = numpy_helper.to_array(tensor)
        for changed in (values + 9, values - 9, values[None]):
            mutant = copy.deepcopy(model)
            mutant.graph.initializer[at].CopyFrom(
                numpy_helper.from_array(np.asarray(changed), tensor.name)
            )
            yield mutant
    for at, attribute in enumerate(model.graph.node[0].attribute):
        for number in (9, -9):
            mutant = copy.deepcopy(model)
            changed = mutant.graph.node[0].attribute[at]
            if attribute.type == onnx.AttributeProto.INT:
                changed.i = number
                yield mutant
            elif attribute.type == onnx.AttributeProto.INTS:
                changed.ints.append(number)
                yield mutant


def refusals_of_flagged_mutants(cases):
    """Return ONNX Runtime's answer to each mutant that is said not to fit its operator."""
    models = list(filter(None, map(resolvable, cases)))
    spread = models[:: max(1, len(models) // EXAMPLES_OF_EACH)]
    return [
        runtime_refusal(mutant)
        for model in spread
        for mutant in mutants(model)
        if "doesn't fit its inputs" in graph_report(mutant).refusal
    ]


@pytest.mark.parametrize("operator", sorted([*ENFORCED, *ENFORCED_IN_PART]))
def test_onnx_runtime_refuses_what_breaks_the_rules_of(examples, operator):
    refusals = refusals_of_flagged_mutants(examples[operator])
    assert refusals
    assert [
        text for text in refusals if not re.search("InferenceError|Type Error", text or "")
    ] == []
