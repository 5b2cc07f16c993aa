"""Batches, host shards, the loader and its state."""
