"""`history`: where a training run went wrong, and which save it can be resumed from."""
