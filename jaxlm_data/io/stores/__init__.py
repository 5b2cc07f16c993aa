"""One attempt at each request to each kind of store. `io/remote.py` retries and checks them."""
