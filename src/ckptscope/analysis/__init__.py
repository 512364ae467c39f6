"""What follows from a list of tensors: selections, folded groups, trees, counts, statistics."""
