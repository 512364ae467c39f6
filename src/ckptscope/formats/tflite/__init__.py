"""Reads TFLite (LiteRT) models: a graph with its constants, as a FlatBuffer."""
