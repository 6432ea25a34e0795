"""fssl."""
