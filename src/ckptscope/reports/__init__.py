"""The work of the commands that look at checkpoints. Each result's `to_json` is its JSON."""
