"""Classes that give some layers settings of their own, against the real class."""

import pytest
from invariants import architecture_of

from ckptscope.architectures import meta_device
from ckptscope.architectures.errors import NotKnownError
from ckptscope.architectures.lookup import full_config

CLASSES = {"gemma4_text": "Gemma4ForCausalLM", "gemma4_unified_text": "Gemma4UnifiedForCausalLM"}
CHANGES = {
    "by default": {},
    "a width": {"global_head_dim": 64},
    "heads that don't apply": {"num_global_key_value_heads": 1},
    "heads": {"num_global_key_value_heads": 1, "attention_k_eq_v": True},
    "stated": {"global_head_dim": 64, "per_layer_config": {"5": {"head_dim": 32}}},
}


@pytest.mark.parametrize("model_type", CLASSES)
@pytest.mark.parametrize("changes", CHANGES)
def test_gemma_4s_layers_of_full_attention(model_type, changes):
    name = CLASSES[model_type]
    stated = {"model_type": model_type, "architectures": [name], "num_hidden_layers": 6}
    stated |= CHANGES[changes]
    real = meta_device.build("transformers", stated, name).state_dict()
    ours = architecture_of(stated).tensors
    assert {key: own.shape for key, own in ours.items()} == {
        key: tuple(own.shape) for key, own in real.items()
    }


def test_a_layers_settings_that_the_tables_lack_are_not_known():
    with pytest.raises(NotKnownError):
        full_config({"model_type": "neomme"}).of_layer(0)
