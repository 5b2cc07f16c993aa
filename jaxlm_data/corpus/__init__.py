"""`Corpus`: the tokens of many files as one stream, and filling a batch from spans of it."""
