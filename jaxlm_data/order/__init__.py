"""Index arithmetic without I/O. Every result here is part of the stored order of rows."""
