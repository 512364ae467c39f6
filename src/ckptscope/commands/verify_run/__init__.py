"""`verify-run`: the evidence of a speech model's run. Nothing else here knows of audio."""
