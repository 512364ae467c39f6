"""Checks a config's quantization against the weights, as the loader's quantizers would."""
