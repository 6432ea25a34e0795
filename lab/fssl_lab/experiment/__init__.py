"""One experiment: its settings, data and parties, and running it."""
