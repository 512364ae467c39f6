"""The command seldom collects cycles, so decoded values must be freed without the collector."""

import gc

import pytest
from builders import FIXTURES

import ckptscope
from ckptscope.values.lazy import Values

MODELS = [
    *sorted(path.parent for path in FIXTURES.glob("quantized/*/expected.npy")),
    *(FIXTURES / name for name in ("llm.gguf", "model.onnx", "voice.ckpt")),
]


@pytest.fixture
def values_in_cycles():
    def found():
        gc.collect()
        return {type(item).__name__ for item in gc.garbage if isinstance(item, Values)}

    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    yield found
    gc.set_debug(0)
    gc.garbage.clear()


def test_no_job_leaves_values_in_a_cycle(values_in_cycles, tmp_path):
    for number, model in enumerate(MODELS):
        ckptscope.stats(model, dequantize=True)
        ckptscope.check(model)
        ckptscope.diff(model, model)
        ckptscope.convert(model, tmp_path / f"{number}.safetensors", dequantize=True)
    assert values_in_cycles() == set()
