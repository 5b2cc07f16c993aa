"""The input formats, a module each. `read` yields a piece's records, and `cut` makes the pieces."""
