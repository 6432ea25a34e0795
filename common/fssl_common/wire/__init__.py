"""The gRPC contract's stubs (`make stubs` writes them), chunking, channels and TLS."""
