"""safetensors: a length, a JSON header, then the tensors back to back."""
