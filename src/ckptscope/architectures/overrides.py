"""The few facts about the loaders that are written by hand, since no table can be made of them."""

# These have a `from_pretrained` of their own, which loads the weights as any other class does.
LOAD_AS_USUAL = ("CsmForConditionalGeneration", "KyutaiSpeechToTextForConditionalGeneration")

# The model type that `AutoConfig` takes in place of the stated one, if the config has a key.
RETYPED = {("mistral", "layer_types"): "ministral"}

# Tensors that sound published models lack: only training reads them, or the loader computes them.
HARMLESS_IF_MISSING = (
    *("masked_spec_embed", "num_batches_tracked"),
    *("position_ids", "relative_position_index", "token_type_ids"),
)

# These classes hold a base model whose pooler they never call. It is often saved without one.
IGNORING_POOLERS = ("EncoderDecoderModel", "SpeechEncoderDecoderModel", "VisionEncoderDecoderModel")

# The name that diffusers gives each layer in an older block of attention, as it loads it.
OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
