"""The built-in architectures, a file for each family."""
