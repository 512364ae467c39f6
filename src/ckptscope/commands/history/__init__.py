"""`history`: a training run, save by save."""
