"""Says why two checkpoints differ, where the evidence shows it."""
