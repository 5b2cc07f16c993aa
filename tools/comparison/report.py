"""Comparing the two sides' records, and counting what was compared."""

import collections
import json

KINDS = {
    "batch": "batches",
    "trace": "traces",
    "fingerprint": "fingerprints",
    "state": "states",
    "check": "checks of the release's states",
    "folder": "written folders",
    "plan": "plans",
    "show": "shown steps",
    "fact": "other facts",
    "refusal": "refusals, with reads past the end",
}
LEAST_READ = 0.85  # two sides that refuse everything agree too, which shows nothing
ENOUGH_TO_JUDGE = 200
MOST_SHOWN = 8
ABSENT = "(absent)"


class Report:
    def __init__(self):
        self.counts = collections.Counter()
        self.pipelines = self.read = self.different = 0

    def add(self, number, old, new):
        self.pipelines += 1
        found = failures(old, new)
        if not found:
            self.count(old, new)
            found = list(differences(old["values"], new["values"]))
            found += rejected_states(old["states"], new["values"])
        if found:
            self.different += 1
            print_differences(number, old.get("repr") or new.get("repr"), found)

    def count(self, old, new):
        self.read += old["read"] and new["read"]
        for label in old["values"].keys() & new["values"].keys():
            kind = "refusal" if is_refusal(old["values"][label]) else label.partition(":")[0]
            self.counts[kind] += 1

    def read_enough(self):
        return self.pipelines < ENOUGH_TO_JUDGE or self.read > LEAST_READ * self.pipelines

    def passed(self):
        return not self.different and self.read_enough()

    def print_summary(self):
        print(f"\nCompared:\n{self.pipelines:9,} pipelines")
        for kind, name in KINDS.items():
            print(f"{self.counts[kind]:9,} {name}")
        print(f"{self.read / self.pipelines:.1%} of the pipelines built and read on both sides.")
        if not self.read_enough():
            print(f"That is too few: over {LEAST_READ:.0%} must.")
        if self.different:
            print(f"Pipelines that differ: {self.different:,}. Run one again with --only N.")
        else:
            print("No differences.")


def is_refusal(value):
    return isinstance(value, dict) and "raised" in value


def failures(old, new):
    sides = {"release": old, "working tree": new}
    return [f"the {name} failed: {r['failure']}" for name, r in sides.items() if "failure" in r]


def rejected_states(states, values):
    """A state that both sides refuse is no difference, but is a fault all the same."""
    return [
        f"the working tree does not accept the release's state of step {step}"
        for step in states
        if values.get(f"check: {step}", int(step)) != int(step)
    ]


def is_added(place, key):
    """A plan may gain keys, and states have gained one setting."""
    return key == "ties" or place.startswith("plan: ")


def differences(old, new, place=""):
    """Yields a line for each smallest part that differs. Order and JSON types count."""
    if json.dumps(old) == json.dumps(new):
        return
    both_dicts = isinstance(old, dict) and isinstance(new, dict)
    both_lists = isinstance(old, list) and isinstance(new, list)
    if both_dicts and not is_refusal(old) and not is_refusal(new):
        for key in [key for key in old | new if key in old or not is_added(place, key)]:
            inner = f"{place} / {key}" if place else key
            yield from differences(old.get(key, ABSENT), new.get(key, ABSENT), inner)
        if not place.startswith("state") and old.keys() == new.keys() and list(old) != list(new):
            yield contrast(f"{place} / order of keys", list(old), list(new))
    elif both_lists and len(old) == len(new):
        for i, (a, b) in enumerate(zip(old, new, strict=True)):
            yield from differences(a, b, f"{place} / {i}")
    else:
        yield contrast(place, old, new)


def contrast(place, old, new):
    """Shows long values from just before where they part."""
    a, b = json.dumps(old), json.dumps(new)
    same = 0
    while same < min(len(a), len(b)) and a[same] == b[same]:
        same += 1
    start = max(0, same - 80)
    part = slice(start, start + 200)
    dots = "…" if start else ""
    return f"{place}\n      release: {dots}{a[part]}\n      tree:    {dots}{b[part]}"


def print_differences(number, description, found):
    print(f"\nPipeline {number}: {description or '(not built)'}")
    for line in found[:MOST_SHOWN]:
        print(f"  - {line}")
    if len(found) > MOST_SHOWN:
        print(f"  - and {len(found) - MOST_SHOWN} more")
    print(end="", flush=True)
