"""The command `seen`, and what `plan`, `show` and `find` say of a later phase."""

import json
import re
from pathlib import Path

import pytest

import jaxlm_data as jd
from tests.helpers import as_released
from tests.phases import DOCUMENTS, assert_epochs, load, save_state, scored, targets_in
from tests.servers import serve

LONGER = {"extends": "run.yaml", "after": "seen-12", "length": 32}


@pytest.mark.parametrize("version", [1, 2])
def test_seen_takes_the_states_of_earlier_releases(lab, version):
    first = jd.load_config("run.yaml").train
    state = save_state(as_released(first.state(12), version))
    lab.cli("seen run.yaml --state state.json --out seen-12")
    later = jd.load_config(LONGER).train
    assert later.check(state) == later.check(first.state(12)) == 12
    assert_epochs(scored(later, of=["web"]), targets_in(DOCUMENTS["web"]), scored(first, range(12)))


def test_seen_takes_a_released_state_after_a_shard_is_lost(lab):
    first = jd.load_config("run.yaml").train
    before, state = scored(first, range(12)), save_state(as_released(first.state(12)))
    name, lost = lab.lose("web", 1)
    lab.cli("seen run.yaml --state state.json --out seen-12")
    later = jd.load_config(LONGER | {"sources": {"web": {"lost": name}}}).train
    assert later.check(state) == 12
    assert_epochs(scored(later, of=["web"]), {*targets_in(DOCUMENTS["web"])} - {*lost}, before)


def test_seen_follows_the_reweights_in_a_state(lab):
    with iter(jd.Loader(jd.load_config("run.yaml").train, prefetch=0)) as batches:
        first = [next(batches) for _ in range(4)]
        batches.reweight({"web": 1})
        first += [next(batches) for _ in range(8)]
        save_state(batches.get_state())
    lab.cli("seen run.yaml --state state.json --out seen-12")
    later = jd.load_config(LONGER).train
    for name in ("web", "code"):
        assert_epochs(scored(later, of=[name]), targets_in(DOCUMENTS[name]), scored(first))


def test_seen_refuses_what_is_not_this_runs_state(lab):
    save_state(jd.load_config({"extends": "run.yaml", "seed": 1}).train.state(12))
    Path("empty.json").write_text("{}")
    for state, words in [
        ("state.json", "Cannot resume at step 12: seed"),
        ("empty.json", "not a state"),
        ("run.yaml", "run.yaml.*holds a loader's state"),
        ("absent.json", "absent.json"),
    ]:
        assert re.search(words, lab.cli(f"seen run.yaml --state {state} --out seen-12", 1))
    assert not Path("seen-12").exists()


@pytest.mark.parametrize(
    ("out", "words", "mended"),
    [
        ("new/seen", "no folder new to save in. Make it first", "new/seen"),
        ("data", "is a folder. Give --out the name of a file", "data/seen"),
        ("long.yaml", "no file that seen wrote. Give --out another name", "other"),
        ("state.json", "no file that seen wrote. Give --out another name", "other"),
        ("seen-12", "checkpoints need it to resume. Give --out another name", "other"),
        ("memory://seen", "is a URL. Save to a local file", "other"),
    ],
)
def test_seen_refuses_a_wrong_destination(lab, out, words, mended):
    lab.stop("run.yaml", 12)
    save_state(load("long.yaml", json.dumps(LONGER)).train.state(15))
    files = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    assert words in lab.cli(f"seen long.yaml --state state.json --out {out}", 1)
    assert files == {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    Path("new").mkdir()
    for _ in range(2):  # it may replace its own result
        assert "at step 15" in lab.cli(f"seen long.yaml --state state.json --out {mended}")
    assert jd.Seen.load(mended).step == 15


def test_after_may_be_a_url(lab):
    lab.stop("run.yaml", 12)
    expected = scored(jd.load_config(LONGER).train, range(12, 20))
    with serve(Path.cwd()) as server:
        later = load("long.yaml", json.dumps(LONGER | {"after": f"{server.url}/seen-12"})).train
        with pytest.raises(jd.DataError, match="after.*absent"):
            jd.load_config(LONGER | {"after": f"{server.url}/absent"})
    assert scored(later, range(12, 20)) == expected


def test_a_state_given_as_after_is_refused_with_the_command_to_run(lab):
    lab.stop("run.yaml", 12)
    Path("long.yaml").write_text("extends: run.yaml\nafter: state.json\n")
    assert re.search("long.yaml.*state.json.*jaxlm-data seen", lab.cli("plan long.yaml", 1))


def test_plan_says_how_each_source_begins(lab):
    first = lab.stop("run.yaml", 12)
    sources = "{web: {overlap: 2}, old_news: null, chats: {path: data/held, weight: 0.1}}"
    Path("next.yaml").write_text(f"{{extends: run.yaml, after: seen-12, sources: {sources}}}")
    # Windows also hold the first token of each document but the first, though they mask it here.
    targets = sum(map(len, DOCUMENTS["web"])) - 1
    rows = [batch["targets"][batch["source"] == 0] for batch in map(first.__getitem__, range(12))]
    unread = targets - sum(int((each != 0).sum()) for each in rows)
    lines = lab.cli("plan next.yaml").splitlines()
    assert lines[0].startswith("after step 12 and 384 tokens: to step 200")
    assert {
        f"web: reads the unread rest of epoch 0: {unread} tokens ({unread / targets:.1%})",
        "code: goes on in its own order",
        "chats: starts anew, because its data is new",
        "old_news: retired",
    } <= {*lines}
    report = json.loads(lab.cli("plan next.yaml --json"))
    assert report["after"] == {"step": 12, "tokens": 384, "retired": ["old_news"]}
    phases = {name: source["phase"] for name, source in report["sources"].items()}
    assert [each["start"] for each in phases.values()] == ["unread rest", "goes on", "anew"]
    assert phases["web"]["unread_tokens"] == unread
    later = list(jd.load_config("next.yaml").train)
    assert [source["drawn"] for source in report["sources"].values()] == [
        sum(int((batch["source"] == number).sum()) for batch in later) for number in range(3)
    ]


def test_plans_json_is_a_data_card(lab):
    before = json.loads(lab.cli("plan run.yaml --json"))
    assert before["after"] is None and before["sources"]["web"]["phase"] is None
    lab.change_everything()
    jd.prepare([{"text": "one"}, {"text": "two"}], "data/text", "bytes")
    Path("card.yaml").write_text("{extends: long.yaml, evals: {text: {path: data/text}}}")
    report = json.loads(lab.cli("plan card.yaml --json"))
    web, code = report["sources"]["web"], report["sources"]["code"]
    assert sorted(web["paths"]) == sorted(map(str, Path.cwd().glob("data/web*/*.h5")))
    assert code["documents"] == 36 and before["sources"]["code"]["documents"] == 40
    assert web["fingerprint"] != before["sources"]["web"]["fingerprint"]
    assert report["sources"]["chats"]["fingerprint"] == jd.Corpus("data/chats").fingerprint
    (text,) = report["evals"]["text"]["sources"].values()
    assert text["documents"] == 2 and text["tokenizer"]["vocab_size"] == 257
    assert web["tokenizer"] is None


def test_plan_checks_the_earlier_state_and_the_hosts_and_plots(lab):
    save_state(jd.load_config("run.yaml").train.state(11), "other.json")
    lab.change_everything()
    assert "step 12" in lab.cli("plan long.yaml --resume state.json --hosts 4").splitlines()[-1]
    assert "goes on after step 12" in lab.cli("plan long.yaml --resume other.json", 1)
    assert "multiple of 3" in lab.cli("plan long.yaml --hosts 3", 1)
    Path("six.yaml").write_text("{extends: long.yaml, batch_size: {0: 4, 12: 6}}")
    lab.cli("plan six.yaml --hosts 3 --resume state.json")  # the past's size no longer matters
    pytest.importorskip("matplotlib")
    lab.cli("plan long.yaml --plot blend.png")
    assert Path("blend.png").read_bytes().startswith(b"\x89PNG")


def test_show_and_find_in_a_later_phase(lab):
    first, lost = lab.change_everything()
    later = jd.load_config("long.yaml").train
    batches = dict(enumerate(later, 12))
    for row in range(4):
        shown = lab.cli(f"show long.yaml --step 12 --row {row}")
        assert {*map(str, batches[12]["tokens"][row])} - {"0"} <= {*re.findall(r"\d+", shown)}
    assert "earlier phase, since this one begins at step 12" in lab.cli(
        "show long.yaml --step 11", 1
    )
    half_read = [
        (number, each)
        for number, each in enumerate(DOCUMENTS["web"])
        if each[0] not in lost and 0 < len({*each} & {*scored(first)}) < len(each) - 1
    ]
    for number, document in (half_read[0], half_read[-1]):
        ids = " ".join(map(str, document[:3]))
        (found,) = json.loads(lab.cli(f"find long.yaml --json --ids {ids}"))
        assert (found["source"], found["document"]) == ("web", number)
        assert found["seen"] == [
            [step, row]
            for step, batch in batches.items()
            for row in range(4)
            if {*batch["tokens"][row].tolist(), *batch["targets"][row].tolist()} & {*document}
        ]
