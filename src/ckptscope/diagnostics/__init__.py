"""Findings and verdicts about a checkpoint, one module for each subject."""
