"""Accuracy, attack success and the other figures of a run."""
