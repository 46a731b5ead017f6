"""The target's batches, and how they take the source's layout."""
