"""Each kind of tokenizer behind one interface, and choosing one by its name or its file."""
