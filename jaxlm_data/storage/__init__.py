"""Files to tokens. Formats say where their bytes lie, and one read path fetches them."""
