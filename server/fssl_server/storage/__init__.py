"""The run folder: committing, resuming and opening older formats."""
