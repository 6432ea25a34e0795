"""Backdoor attacks, a file each. They exist to measure defenses on a test bed."""
