"""Sweeps: grids of experiments and seeds."""
