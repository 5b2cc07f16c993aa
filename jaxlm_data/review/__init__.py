"""Looking at a run from outside: what it will read, and what any row of it holds."""
