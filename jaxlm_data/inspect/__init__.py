"""Looking at a run or at files from outside: `plan`, `show`, `find`, `info` and `verify`."""
