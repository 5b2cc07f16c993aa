"""`Corpus`, and reading spans of it into a batch.

- To open one: discover.py finds the files, and store.py joins their arrays into columns.
- To choose from it: views.py, with the bounds of documents.py.
- To read a batch: layout.py, and below it gather.py.
"""
