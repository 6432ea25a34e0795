"""The server on the network: gRPC and metrics."""
