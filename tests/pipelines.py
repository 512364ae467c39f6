"""Tiny pipelines that diffusers builds and can call.

Each function takes the sizes of the VAE and of the text encoders. With its defaults, the parts fit.
"""

import inspect

import diffusers
import numpy as np
import PIL.Image
import transformers

LATENTS, WIDTH, POOLED = 4, 16, 8
HEADS = {"num_attention_heads": 2, "attention_head_dim": 12}
FLUX = HEADS | {"num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (4, 4, 4)}


def tokenizer():
    words = ["<|startoftext|>", "<|endoftext|>", "a</w>"]
    vocabulary = {word: number for number, word in enumerate(words)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=8)


def clip(width, projection=None):
    config = transformers.CLIPTextConfig(
        vocab_size=8, hidden_size=width, projection_dim=projection or width, intermediate_size=8,
        num_hidden_layers=2, num_attention_heads=2, bos_token_id=0, eos_token_id=1,
    )  # fmt: skip
    if projection:
        return transformers.CLIPTextModelWithProjection(config)
    return transformers.CLIPTextModel(config)


def t5(width, model=transformers.T5EncoderModel):
    sizes = {"d_ff": 8, "d_kv": 4, "num_layers": 1, "num_heads": 2}
    return model(model.config_class(vocab_size=8, d_model=width, **sizes))


def vae(latents):
    sizes = {"block_out_channels": (8,), "norm_num_groups": 4, "sample_size": 16}
    return diffusers.AutoencoderKL(latent_channels=latents, shift_factor=0.0, **sizes)


def video_vae(model, latents):
    return model(
        base_dim=3, z_dim=latents, dim_mult=[1, 1, 1, 1], num_res_blocks=1,
        latents_mean=[0.0] * latents, latents_std=[1.0] * latents,
    )  # fmt: skip


def unet(**changes):
    settings = {
        "block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1,
        "cross_attention_dim": WIDTH, "attention_head_dim": 2, "sample_size": 16,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }  # fmt: skip
    return diffusers.UNet2DConditionModel(**settings | changes)


def ddim():
    return diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)


def flow():
    return diffusers.FlowMatchEulerDiscreteScheduler()


def stable_diffusion(latents=LATENTS, width=WIDTH, kind="StableDiffusionPipeline", inputs=LATENTS):
    parts = vae(latents), clip(width), tokenizer(), unet(in_channels=inputs), ddim()
    return getattr(diffusers, kind)(*parts, None, None, requires_safety_checker=False)


def inpainting(latents=LATENTS, width=WIDTH):
    return stable_diffusion(latents, width, "StableDiffusionInpaintPipeline", 2 * LATENTS + 1)


def xl_unet(width, time_ids):
    return unet(
        cross_attention_dim=width, addition_embed_type="text_time", addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=POOLED + 2 * time_ids,
    )  # fmt: skip


def sdxl(latents=LATENTS, width=WIDTH, pooled=POOLED):
    encoders = clip(width), clip(8, pooled), tokenizer(), tokenizer()
    denoiser = xl_unet(WIDTH + 8, 6)
    return diffusers.StableDiffusionXLPipeline(vae(latents), *encoders, denoiser, ddim())


def refiner(latents=LATENTS, width=WIDTH, pooled=POOLED):
    encoders = None, clip(width, pooled), None, tokenizer()
    return diffusers.StableDiffusionXLImg2ImgPipeline(
        vae(latents), *encoders, xl_unet(WIDTH, 5), ddim(), requires_aesthetics_score=True
    )


def sd3(latents=LATENTS, width=WIDTH, pooled=POOLED):
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=16, in_channels=LATENTS, out_channels=LATENTS, num_layers=1,
        joint_attention_dim=WIDTH, caption_projection_dim=24, pooled_projection_dim=POOLED + 4,
        **HEADS,
    )  # fmt: skip
    encoders = clip(4, 4), tokenizer(), clip(4, pooled), tokenizer(), t5(width), tokenizer()
    return diffusers.StableDiffusion3Pipeline(transformer, flow(), vae(latents), *encoders)


def flux(latents=LATENTS, width=WIDTH, pooled=POOLED, kind="FluxPipeline", **channels):
    sizes = {"in_channels": 4 * LATENTS, "joint_attention_dim": WIDTH} | channels
    transformer = diffusers.FluxTransformer2DModel(pooled_projection_dim=POOLED, **FLUX, **sizes)
    encoders = clip(pooled), tokenizer(), t5(width), tokenizer()
    return getattr(diffusers, kind)(flow(), vae(latents), *encoders, transformer)


def flux_fill(latents=LATENTS, width=WIDTH):
    channels = {"in_channels": 4 * (2 * LATENTS + 1), "out_channels": 4 * LATENTS}
    return flux(latents, width, kind="FluxFillPipeline", **channels)


def chroma(latents=LATENTS, width=WIDTH):
    transformer = diffusers.ChromaTransformer2DModel(
        in_channels=4 * LATENTS, joint_attention_dim=WIDTH, approximator_hidden_dim=8,
        approximator_layers=1, **FLUX,
    )  # fmt: skip
    return diffusers.ChromaPipeline(flow(), vae(latents), t5(width), tokenizer(), transformer)


def qwen_image(latents=LATENTS, width=WIDTH):
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=4 * LATENTS, out_channels=LATENTS, num_layers=1, joint_attention_dim=WIDTH,
        axes_dims_rope=(4, 4, 4), **HEADS,
    )  # fmt: skip
    rope = {"rope_type": "default", "mrope_section": [1, 1, width // 4 - 2], "rope_theta": 1e4}
    text = {
        "vocab_size": 8, "hidden_size": width, "intermediate_size": 8, "num_hidden_layers": 1,
        "num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rope,
        "bos_token_id": 0, "eos_token_id": 1,
    }  # fmt: skip
    sight = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    sight["out_hidden_size"] = width
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=sight)
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    autoencoder = video_vae(diffusers.AutoencoderKLQwenImage, latents)
    return diffusers.QwenImagePipeline(flow(), autoencoder, encoder, tokenizer(), transformer)


def pixart(latents=LATENTS, width=WIDTH):
    transformer = diffusers.PixArtTransformer2DModel(
        sample_size=16, in_channels=LATENTS, out_channels=2 * LATENTS, num_layers=1,
        cross_attention_dim=24, caption_channels=WIDTH, **HEADS,
    )  # fmt: skip
    return diffusers.PixArtAlphaPipeline(tokenizer(), t5(width), vae(latents), transformer, ddim())


def sana(latents=LATENTS, width=WIDTH):
    transformer = diffusers.SanaTransformer2DModel(
        in_channels=LATENTS, out_channels=LATENTS, num_layers=1, num_cross_attention_heads=2,
        cross_attention_head_dim=12, cross_attention_dim=24, caption_channels=WIDTH, **HEADS,
    )  # fmt: skip
    blocks = {"block_out_channels": (8, 8), "layers_per_block": (1, 1), "qkv_multiscales": ((), ())}
    sides = {f"{side}_{key}": own for side in ("encoder", "decoder") for key, own in blocks.items()}
    autoencoder = diffusers.AutoencoderDC(latent_channels=latents, **sides)
    config = transformers.Gemma2Config(
        vocab_size=8, hidden_size=width, intermediate_size=8, num_hidden_layers=1, head_dim=4
    )
    encoder = transformers.Gemma2Model(config)
    return diffusers.SanaPipeline(tokenizer(), encoder, autoencoder, transformer, flow())


def wan(latents=LATENTS, width=WIDTH):
    transformer = diffusers.WanTransformer3DModel(
        in_channels=LATENTS, out_channels=LATENTS, text_dim=WIDTH, ffn_dim=8, num_layers=1, **HEADS
    )
    return diffusers.WanPipeline(
        tokenizer=tokenizer(), text_encoder=t5(width, transformers.UMT5EncoderModel),
        vae=video_vae(diffusers.AutoencoderKLWan, latents), scheduler=flow(),
        transformer=transformer,
    )  # fmt: skip


def call(pipeline):
    """Make one tiny picture from a prompt, with whichever further inputs the pipeline takes."""
    picture = PIL.Image.fromarray(np.zeros((32, 32, 3), np.uint8))
    inputs = {
        "prompt": "a " * 40, "num_inference_steps": 2, "height": 32, "width": 32, "num_frames": 1,
        "image": picture, "mask_image": picture, "strength": 1.0, "max_sequence_length": 48,
        "use_resolution_binning": False, "clean_caption": False, "complex_human_instruction": None,
    }  # fmt: skip
    taken = inspect.signature(pipeline.__call__).parameters
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(**{name: value for name, value in inputs.items() if name in taken})
