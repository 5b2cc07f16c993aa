"""Object stores and web servers: requests that are retried, checked and held to one version."""
