"""`--by-content`: pairs tensors by their values. Fingerprints propose, and comparisons confirm."""
