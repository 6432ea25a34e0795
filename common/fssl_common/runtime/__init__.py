"""What every process needs: devices, logs, files, seeds and the command line."""
