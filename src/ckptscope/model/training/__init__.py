"""What trainers save beside the weights: optimizer state, averaged copies and counters."""
