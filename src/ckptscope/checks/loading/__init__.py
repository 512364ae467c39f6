"""The rules on whether a checkpoint loads in its loader, and the answer that they come to."""
