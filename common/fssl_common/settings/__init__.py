"""Typed settings, how files and flags fill them, and the plan that clients get."""
