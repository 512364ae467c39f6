"""The few facts about the loaders that are written by hand, since no table can be made of them."""

# These have a `from_pretrained` of their own, which loads the weights as any other class does.
LOAD_AS_USUAL = ("CsmForConditionalGeneration", "KyutaiSpeechToTextForConditionalGeneration")

# The model type that `AutoConfig` takes in place of the stated one, if the config has a key.
RETYPED = {("mistral", "layer_types"): "ministral"}

# What these classes change in each layer of full attention, as a formula, unless a config states
# its own `per_layer_config`. Tracing can't follow how they build that.
_AS_IN_GEMMA_4 = """{
    'head_dim': stated.get('global_head_dim', 512),
    'num_key_value_heads': (not has(config, 'attention_k_eq_v') or attention_k_eq_v)
        and stated.get('num_global_key_value_heads') or num_key_value_heads,
}"""
FULL_ATTENTION_CHANGES = {
    **dict.fromkeys(("diffusion_gemma_text", "gemma4_text", "gemma4_unified_text"), _AS_IN_GEMMA_4),
    "embedding_gemma2_text": """{
        'head_dim': stated.get('global_head_dim', 512),
        'num_key_value_heads': stated.get('num_global_key_value_heads', 1),
    }""",
    **dict.fromkeys(("neomme", "step3p5"), "unknown()"),
}

# Where one of these doesn't hold, the class fails in a step that the tracer skips.
_HAS_A_PATCH = "min(as_list(image_size)) >= max(as_list(patch_size))"
LIMITS = {
    "AutoencoderDC": "len(encoder_qkv_multiscales) >= len(encoder_block_out_channels)"
    " and len(decoder_qkv_multiscales) >= len(decoder_block_out_channels)",
    **dict.fromkeys(("bamba", "granitemoehybrid"), "len(time_step_limit or (0, 1)) == 2"),
    "cvt": "all([depth[i] > i for i in range(len(depth))])",
    "kosmos_2_5_text_model": "(pad_token_id or 0) < max_position_embeddings",
    "llama4_vision_model": _HAS_A_PATCH,
    "swinv2": "min(as_list(image_size)) >= max(as_list(patch_size)) * 2 ** (len(depths) - 1)",
    "videomae": _HAS_A_PATCH,
    "xglm": "(pad_token_id or 0) < max_position_embeddings",
}

# With one of these keys in a config, `from_pretrained` takes a way that the tables don't follow.
STEERING_KEYS = (
    *("configuration_files", "experts_implementation", "fusion_config"),
    *("attribute_map", "self", "sub_configs", "use_return_dict"),  # these hide the class's own
)

# Tensors that sound published models lack: only training reads them, or the loader computes them.
HARMLESS_IF_MISSING = (
    *("masked_spec_embed", "num_batches_tracked"),
    *("position_ids", "relative_position_index", "token_type_ids"),
)

# How the names end of the stored buffers that hold no floats. The tables record no types.
BUFFER_DTYPES = {
    "int64": (
        *("num_batches_tracked", "position_ids", "relative_position_index", "token_type_ids"),
        *("_receivers", "_senders", "summary_idxs", "tid2eid"),
    ),
    "bool": ("attn.bias",),
}

# These classes hold a base model whose pooler they never call. It is often saved without one.
IGNORING_POOLERS = ("EncoderDecoderModel", "SpeechEncoderDecoderModel", "VisionEncoderDecoderModel")

# The name that diffusers gives each layer in an older block of attention, as it loads it.
OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
