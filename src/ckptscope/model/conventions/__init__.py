"""Each framework's way with a model: its names, its axis orders and where it keeps settings."""
