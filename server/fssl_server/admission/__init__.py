"""What an upload must pass before any defense sees it."""
