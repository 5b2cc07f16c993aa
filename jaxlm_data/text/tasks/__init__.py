"""What each task makes of a record: first a document, then its tokens and other columns."""
