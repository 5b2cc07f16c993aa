"""What one side saw of one pipeline, as JSON that should be the same on the other side."""

import hashlib
import json
import os
import traceback

import numpy as np

import jaxlm_data as jd


class Record:
    """Values by label. A label begins with one of the report's kinds, and a colon."""

    def __init__(self):
        self.values = {}
        self.states = {}
        self.description = None
        self.read = False

    def note(self, label, value):
        unique, count = label, 1
        while unique in self.values:
            count += 1
            unique = f"{label} ({count})"
        self.values[unique] = value

    def attempt(self, label, function, *arguments, **options):
        """Returns what the function does. If the library refuses, notes that and returns None."""
        try:
            return function(*arguments, **options)
        except Exception as error:
            if not is_from_library(error):
                raise  # a slip of this tool's would otherwise pass as a refusal on both sides
            self.note(label, {"raised": public_type(error)})
            return None

    def observe(self, label, function, *arguments, **options):
        """As `attempt`, but notes the result too."""
        value = self.attempt(label, function, *arguments, **options)
        if value is not None:
            self.note(label, value)
        return value

    def finished(self):
        whole = {
            "repr": self.description,
            "read": self.read,
            "values": self.values,
            "states": self.states,
        }
        # Each side writes in a folder of its own, whose name is no difference.
        own = json.dumps(os.getcwd())[1:-1]
        return json.loads(json.dumps(whole, default=repr).replace(own, "."))


def is_from_library(error):
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    return any(module.partition(".")[0] == "jaxlm_data" for module in modules)


def public_type(error):
    """Private subclasses may come and go, since nobody can catch them by name."""
    for kind in type(error).__mro__:
        if kind.__name__ in jd.__all__ or not kind.__module__.startswith("jaxlm_data"):
            return kind.__name__


def full_repr(value):
    """Returns the longest text that grain's DataLoader would take for this source's repr."""
    text = repr(value)
    whole = text.full() if hasattr(text, "full") else text
    assert text == whole
    return whole


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def array_summary(values):
    array = np.asarray(values)
    return f"{array.dtype.str} {array.shape} {digest(array.tobytes())}"


def batch_summary(batch):
    """Holds the columns' order, and the promise that they are contiguous and writable."""
    return {
        name: f"{array_summary(values)} C={values.flags.c_contiguous} W={values.flags.writeable}"
        for name, values in batch.items()
    }


def without_additions(manifest):
    """Leaves out the counts that a later release has added to a manifest or a receipt."""
    if isinstance(manifest, list):
        return list(map(without_additions, manifest))
    if isinstance(manifest, dict):
        return {k: without_additions(v) for k, v in manifest.items() if k != "text_bytes"}
    return manifest


def folder_summary(folder):
    summary = {}
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        data = path.read_bytes()
        if path.name == "manifest.json" or path.match(".job/shard-*.json"):
            data = json.dumps(without_additions(json.loads(data))).encode()
        if path.name not in ("lock", "round.json"):  # these only keep jobs apart
            summary[str(path.relative_to(folder))] = digest(data)
    return summary
