"""Images from folders, .npz files and named data sets, and how they are dealt out to clients."""
