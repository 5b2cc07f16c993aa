"""Text to token ids: input files, tokenizers, and what each task makes of a record."""
