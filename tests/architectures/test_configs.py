"""A config as its class would have it, whatever a file states."""

from contextlib import suppress

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from invariants import architecture_of

from ckptscope.architectures.configs import config_of
from ckptscope.architectures.errors import NotKnownError, RefusedError

TYPES = ["llama", "gemma3", "gpt2", "qwen3_moe", "bert", "swin"]
SHARED_KEYS = ["rope_scaling", "per_layer_config", "layer_types", "torch_dtype", "text_config"]
SCALARS = st.sampled_from([None, True, 0, -1, 3, 5.0, 10**30, "5", "", {"__float__": "NaN"}])
KEYS = st.sampled_from(["0", "model_type", "rope_type", "factor", "full_attention"])
VALUES = st.recursive(SCALARS, lambda own: st.lists(own) | st.dictionaries(KEYS, own), max_leaves=3)


@pytest.mark.parametrize(
    ("model_type", "stated", "setting"),
    [
        ("gemma3_text", {"hidden_size": 3840, "num_attention_heads": 16}, "head_dim"),
        ("llama", {"hidden_size": 3840, "num_attention_heads": 16}, "head_dim"),
        ("gpt2", {"hidden_size": 24}, "n_embd"),
        (
            "llama",
            {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
            "rope_parameters",
        ),
        ("gemma3_text", {"rope_local_base_freq": 5.0}, "rope_parameters"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 30}, "layer_types"),
    ],
)
def test_a_setting_is_what_the_class_makes_it(model_type, stated, setting):
    ours = config_of(model_type, stated).get(setting)
    assert ours == getattr(transformers.AutoConfig.for_model(model_type, **stated), setting)


@settings(max_examples=300)
@given(st.sampled_from(TYPES), st.data())
def test_any_value_gives_a_model_or_a_reason(model_type, data):
    keys = sorted({*config_of(model_type, {}).values, *SHARED_KEYS} - {"model_type"})
    changes = data.draw(st.dictionaries(st.sampled_from(keys), VALUES, max_size=2))
    with suppress(NotKnownError, RefusedError):
        assert architecture_of({"model_type": model_type, **changes}).tensors


def test_a_model_beyond_any_real_size_is_not_known():
    with pytest.raises(NotKnownError, match="beyond any real"):
        architecture_of({"model_type": "llama", "num_hidden_layers": 10**9})
