"""Checks a LoRA against its base, as `PeftModel.from_pretrained` would."""
