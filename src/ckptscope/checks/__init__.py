"""From a checkpoint to findings, one module for each subject."""
