"""HDF5: finding where a file keeps its tokens, and writing shards."""
