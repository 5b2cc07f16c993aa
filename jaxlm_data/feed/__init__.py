"""From rows to steps: batches, host shards, the loader and its state. See `schedule.py`."""
