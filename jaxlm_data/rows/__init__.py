"""`Rows`, and each kind of it."""
