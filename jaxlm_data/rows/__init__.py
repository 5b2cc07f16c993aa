"""`Rows`, the three contracts that its kinds are written on, and the kinds, one a file."""
