"""File formats: the `Format` protocol, its registry, and a module for each format."""
