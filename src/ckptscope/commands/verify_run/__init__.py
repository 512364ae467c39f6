"""Checks the files that a speech model's run left behind, for the command `verify-run`."""
