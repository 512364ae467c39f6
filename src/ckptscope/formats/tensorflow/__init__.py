"""Reads TensorFlow's checkpoints, which are also a SavedModel's variables."""

INDEX = ".index"
