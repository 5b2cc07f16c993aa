"""`Rows`: the four bases, the kinds that are built on them, and reading them. See `base.py`."""
