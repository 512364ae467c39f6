"""Runs the interactive browser of `ckptscope browse`, which is built on Textual."""
