"""The network that wraps an encoder, its weights and files, and the kNN measure of its quality.

An encoder is a function of `image_size`, or of nothing. It returns a module that maps normalized images (N, 3, H, W)
to embeddings (N, D).
"""
