"""Looking at a run or at files from outside: `plan`, `show`, `info` and `verify`."""
