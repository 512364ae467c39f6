"""Makes the tables of architectures from transformers and diffusers, and proves them."""
