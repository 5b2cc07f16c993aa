"""Finding and listing files, reading byte ranges and writing atomically, local or remote."""
