"""Each release's record: what its programs gave then, they give now, and their states resume.

Never make a record again to let a test pass. If a release's result was wrong, its program belongs
in test_corrections.py, and the change in CHANGELOG.md.
"""

import contextlib

import pytest

from tests.releases import programs

RELEASES = sorted(path.parent.name for path in programs.HOME.glob("*/record.jsonl.gz"))
ENTRIES = {
    f"{release}-{number}": (release, entry)
    for release in RELEASES
    for number, entry in enumerate(programs.read_record(release))
}
# The upgrade steps in CHANGELOG.md that a recorded program needs. None of them may change its rows.
UPGRADES = {'"repeat": 2, "weight"': '"weight"'}  # a config key without effect is left out


def upgraded(program):
    for old, new in UPGRADES.items():
        program = program.replace(old, new)
    return program


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {release: tmp_path_factory.mktemp(release) for release in RELEASES}
    for release, folder in made.items():
        programs.lay_out(release, folder)
    return made


@pytest.mark.parametrize("name", ENTRIES)
def test_a_program_gives_what_it_gave_and_its_states_resume(name, folders):
    release, entry = ENTRIES[name]
    print(entry["program"])
    with contextlib.chdir(folders[release]):
        try:
            planned, reweights = programs.run(entry["program"])
        except ValueError:
            planned, reweights = programs.run(upgraded(entry["program"]))
    assert programs.observed(programs.reweighted(planned, reweights)) == entry["gave"]
    for state in entry["states"]:
        assert planned.check(state) == state["step"]
    if reweights:  # which only the state tells the planned run of
        replayed = planned.replay(entry["states"][-1])
        assert programs.batches_digest(replayed) == entry["gave"]["batches"]
