"""The default defense. docs/defenses.md explains it."""
