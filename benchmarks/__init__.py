"""Speed and memory, side by side with Flower and with the limits. `make benchmarks` runs them all."""
