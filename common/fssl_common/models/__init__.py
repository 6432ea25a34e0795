"""Encoders, and the network that wraps one.

An encoder is a function without arguments, registered under `fssl.encoders`. It returns a module that maps
normalized images (N, 3, H, W) to embeddings (N, D).
"""
