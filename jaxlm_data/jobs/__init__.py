"""Jobs that write folders of shards, in parallel and restartably: `prepare` and `write`."""
