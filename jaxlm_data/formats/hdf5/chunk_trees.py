"""Fetches the B-trees that list a remote HDF5 file's chunks, a level at a time.

libhdf5 asks for one node after another, and holds h5py's global lock meanwhile. A store would then
get one request at a time, however many files were being opened. What is fetched here is only what
libhdf5 is likely to ask for. It still reads the tree itself, so a wrong guess costs only time.
"""

import re

import numpy as np

from jaxlm_data.io.files import PAGE, File

# A node of version 1 has this signature, a byte for its level, two for its number of children, and
# two addresses. Then come keys and the children's addresses in turn. Each key has a word for the
# chunk's size and filters, and one for each of its offsets, which are all 0 in a root's first key.
_ROOT = re.compile(rb"(?s)TREE\x01[^\0]..\xff{16}.{8}((?:\0{8}){1,33})")
_HEADER, _MOST_CHILDREN = 3, 64  # words
_MOST_NODES = 4096  # of a level, at about 3 KB each


def fetch_nodes(file: File) -> dict[int, bytes]:
    """Returns, by their offsets, the first page and the nodes of each tree whose root is in it."""
    head = file.head(PAGE)
    fetched = {0: head}
    for root in _ROOT.finditer(head):
        key = 1 + len(root[1]) // 8
        size = 8 * (_HEADER + key + _MOST_CHILDREN * (key + 1))
        nodes = [head[root.start() :][:size]]
        while children := {child for node in nodes for child in _children(node, key)}:
            places = sorted(at for at in children - fetched.keys() if at + size <= file.size)
            nodes = [head[at : at + size] for at in places if at + size <= len(head)]
            nodes += file.system.read_many(
                [(file, at, size) for at in places[len(nodes) : _MOST_NODES]]
            )
            fetched.update(zip(places, nodes, strict=False))
    return fetched


def _children(node: bytes, key: int) -> list[int]:
    """Returns the addresses of the nodes below one whose keys have `key` words."""
    if not node.startswith(b"TREE\x01") or not node[5]:  # below level 0 are the chunks
        return []
    words = np.frombuffer(node, "<u8", len(node) // 8)
    return words[_HEADER + key :: key + 1][: int.from_bytes(node[6:8], "little")].tolist()
