"""From a target to open checkpoints: folders, shards and model configs."""
