"""`diff`: pairs the tensors of two checkpoints, measures them, and names the causes."""
