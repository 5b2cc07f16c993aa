"""Later phases as a lab makes them: `jaxlm-data seen`, and then a config with `after`."""

import json
import re
import shutil
from pathlib import Path

import pytest

import jaxlm_data as jd
from tests.helpers import assert_same
from tests.phases import (
    DOCUMENTS,
    RUN,
    assert_epochs,
    epochs_of_long,
    load,
    save_state,
    scored,
    targets_in,
)

FOLDERS = {"web": ["web", "web-2"], "code": ["code"], "chats": ["chats"]}


def test_everything_changes_at_once(lab):
    first, lost = lab.change_everything()
    assert {*scored(first)} & {*lost} and scored(first, of=["old_news"])
    long = jd.load_config("long.yaml").train
    assert long.check(json.loads(Path("state.json").read_text())) == 12
    later = list(long)
    assert len(later) == 188 and later[0]["tokens"].shape == (4, 32)
    for name, epoch in epochs_of_long(lost).items():
        assert_epochs(scored(later, of=FOLDERS[name]), epoch, scored(first))
    assert not scored(later, of=["old_news"])
    seen = long.tokens_seen(200)
    assert sum(seen.values()) == 12 * 32 + 188 * 128 and 0 < seen["old_news"] < 12 * 32


def test_a_third_phase_needs_only_the_last_file_which_is_found_beside_its_config(lab):
    first, lost = lab.change_everything()
    Path("anneal").mkdir()
    second = lab.stop("long.yaml", 16, "anneal/seen-16")
    before = scored(first) + scored(second, range(12, 16))
    assert len(set(before)) == len(before)
    Path("seen-12").unlink()
    text = "{extends: ../long.yaml, after: seen-16, length: 48, sources: {chats: {weight: 1}}}"
    third = load("anneal/last.yaml", text).train
    assert third.check(second.state(16)) == 16
    epochs = epochs_of_long(lost)
    epochs["chats"] = [t for d in DOCUMENTS["chats"] for t in d[max(len(d) // 2, 1) :]]  # all fit
    later = list(third)
    for name, epoch in epochs.items():
        assert_epochs(scored(later, of=FOLDERS[name]), epoch, before)


SCHEDULES = {
    "steps": """
        batch_size: {0: 2, 9: 6, 30: 4}
        piece_length: {0: 4, 14: 8}
        stages: {7: {weights: {web: 1, code: 3}, ramp: 10}, 25: {old_news: 1, web: 1}}""",
    "tokens": """
        tokens: 1500
        batch_size: {0: 16 tokens, 150 tokens: 48 tokens, 1.1K: 4}
        piece_length: {0: 4, 400 tokens: 8}
        stages: {100 tokens: {weights: {web: 1, code: 3}, ramp: 450 tokens}, 0.9K: {web: 1}}""",
    "shares": """
        batch_size: {0: 2, 10%: 6, 75%: 4}
        piece_length: {0: 4, 30%: 8}
        stages: {8%: {weights: {web: 1, code: 3}, ramp: 30%}, 60%: {old_news: 1, web: 1}}""",
    "skips": """
        weights_by: tokens
        batch_size: {0: 2, 20%: 6}
        skip: [[2, 4], [11, 13], [27, 28]]
        exclude: {3: {web: [1, 2, 3, 4, 5]}, 15: {code: [5, 6, 7, 8]}}
        stages: {8%: {weights: {web: 1, code: 3}, ramp: 30%}, 24: {old_news: 1, web: 1}}""",
}


@pytest.mark.parametrize("units", SCHEDULES)
def test_a_config_that_only_adds_after_is_a_resume(lab, units):
    steps = "" if units == "tokens" else "\nsteps: 40"
    keys = re.sub("\n +", "\n", SCHEDULES[units])
    run = load("0.yaml", f"extends: run.yaml{steps}{keys}").train
    earlier, whole = 0, list(run)
    for step in (5, 11, 20, 33):
        stopped = lab.stop(f"{earlier}.yaml", step)
        later = load(f"{step}.yaml", f"{{extends: {earlier}.yaml, after: seen-{step}}}").train
        assert later.check(stopped.state(step)) == step
        for ours, theirs in zip(later, whole[step:], strict=True):
            assert_same(ours, theirs)
        assert later.tokens_seen(len(run)) == run.tokens_seen(len(run))
        earlier = step


def test_it_is_a_resume_also_within_a_ramp_that_began_after_a_change_of_length(lab):
    lab.stop("run.yaml", 6)
    stages = "{9: {weights: {code: 1}, ramp: 1300 tokens}}"  # which is no whole number of steps
    load("long.yaml", f"{{extends: run.yaml, after: seen-6, length: 32, stages: {stages}}}")
    long = lab.stop("long.yaml", 11)
    later = jd.load_config({"extends": "long.yaml", "after": "seen-11"}).train
    assert scored(later, range(11, 30)) == scored(long, range(11, 30))


@pytest.mark.parametrize("size", ["128 tokens", "{0: 64 tokens, 200 tokens: 128 tokens}"])
def test_tokens_count_each_step_at_the_length_that_it_had(lab, size):
    load("base.yaml", f"extends: run.yaml\ntokens: 9000\nbatch_size: {size}")
    lab.stop("base.yaml", 6)
    later = load(
        "long.yaml",
        """{extends: base.yaml, after: seen-6, length: 32, batch_size: {2K: 256 tokens},
        stages: {3K: {code: 1}, 50%: {web: 1}}}""",
    ).train
    before, expected = 0, []
    while before < 9000:
        tokens = 256 if before >= 2000 else 64 if before < 200 and "64" in size else 128
        only = {0} if before >= 4500 else {1} if before >= 3000 else None
        expected.append((tokens, only))
        before += tokens
    assert len(later) == len(expected) and sum(later.tokens_seen(len(later)).values()) == before
    for batch, (tokens, only) in zip(later, expected[6:], strict=True):
        assert batch["tokens"].shape == (tokens // 32, 32)
        assert {*batch["source"]} == only if only else len({*batch["source"]}) > 1


def test_a_ramp_in_tokens_ends_where_its_tokens_do_across_a_change_of_length(lab):
    stages = "stages: {4: {weights: {code: 1}, ramp: 2816 tokens}}"  # 8 * 32 + 20 * 128
    load("base.yaml", f"extends: run.yaml\n{stages}")
    lab.stop("base.yaml", 12)
    later = load("long.yaml", "{extends: base.yaml, after: seen-12, length: 32}")
    spans = [(stage["start"], stage["ramp"]) for stage in jd.plan(later)["stages"]]
    assert spans == [(12, True), (32, False)]
    assert scored(later.train, range(12, 32), of=["web"])
    assert not scored(later.train, range(33, 60), of=["web", "old_news"])


def test_skipped_rows_stay_skipped_and_excluded_documents_stay_out(lab):
    plain = jd.load_config("run.yaml").train
    skipped = scored(plain, range(2, 5))
    keys = "skip: [[2, 5]], exclude: {0: {web: [7, 9]}, 20: {code: [10]}}"
    load("base.yaml", f"{{extends: run.yaml, {keys}}}")
    before = scored(lab.stop("base.yaml", 8), range(8))
    # The new folder comes first, so that the excluded documents get other numbers.
    web = "{path: [data/web-2, data/web], sort: false}"
    text = f"{{extends: base.yaml, after: seen-8, length: 32, sources: {{web: {web}}}}}"
    later = load("long.yaml", text).train
    kept = [each for i, each in enumerate(DOCUMENTS["web"]) if i not in (7, 9)]
    epoch = targets_in(kept + DOCUMENTS["web-2"])
    assert_epochs(scored(later, of=FOLDERS["web"]), epoch, before + skipped)
    excluded = {*DOCUMENTS["code"][10]}
    assert excluded & {*scored(later, range(8, 20))}
    assert not excluded & {*scored(later, range(20, 200))}


def test_evaluation_sets_begin_at_their_start_and_take_the_new_length(lab):
    load("base.yaml", "{extends: run.yaml, evals: {held: {path: data/held}}}")
    lab.stop("base.yaml", 12)
    later = load("long.yaml", "{extends: base.yaml, after: seen-12, length: 32}")
    assert later.evals["held"][0]["tokens"].shape == (4, 32)
    assert scored(later.evals["held"]) == targets_in(DOCUMENTS["held"])
    with pytest.raises(ValueError, match="overlaps_training"):
        jd.load_config({"extends": "long.yaml", "sources": {"web": {"path": "data/held"}}})


def test_a_simulated_run_keeps_to_its_share(lab):
    load("base.yaml", "{extends: run.yaml, tokens: 6400, simulate: 12800}")
    first = lab.stop("base.yaml", 6)
    same = load("same.yaml", "{extends: base.yaml, after: seen-6}").train
    assert scored(same) == scored(first, range(6, 200))
    with pytest.raises(
        ValueError, match="another share of source 'web'.*give each source a subset"
    ):
        load("long.yaml", "{extends: base.yaml, after: seen-6, length: 32}")
    load("base.yaml", "{extends: run.yaml, sources: {web: {subset: 0-0.5}}}")
    first = lab.stop("base.yaml", 6)
    long = load("long.yaml", "{extends: base.yaml, after: seen-6, length: 32}").train
    assert_epochs(scored(long, of=["web"]), {*scored(first, of=["web"])}, scored(first, range(6)))


def test_a_hold_out_by_content_stays_held_out_as_shards_come_and_go(lab):
    first = load(
        "base.yaml",
        """{length: 8, batch_size: 4, repeat: 2,
        sources: {web: {path: data/web, segments: true,
                        split: {weights: [3, 1], part: 0, by: content}}},
        evals: {web: {path: data/web, split: {weights: [3, 1], part: 1, by: content}}}}""",
    )
    before, held = scored(first.train, range(9)), scored(first.evals["web"])
    save_state(first.train.state(9))
    name, lost = lab.lose("web", 2)
    lab.cli("seen base.yaml --state state.json --out seen-9")
    web = {"web": {"path": ["data/web", "data/web-2"], "lost": [name]}}
    keys = {"extends": "base.yaml", "after": "seen-9", "length": 32, "sources": web, "evals": web}
    later = jd.load_config(keys)
    now_held = {*scored(later.evals["web"])}
    assert {*scored(later.evals["web"], of=["web"])} == {*held} - {*lost} != {*held}
    assert scored(later.evals["web"], of=["web-2"])
    everything = targets_in(DOCUMENTS["web"] + DOCUMENTS["web-2"])
    assert_epochs(scored(later.train), {*everything} - {*lost} - now_held, before)


def test_a_lost_shard_of_packed_rows_needs_the_runs_cache(lab, monkeypatch, tmp_path):
    first = jd.load_config("run.yaml").train
    before = scored(first, range(12))
    save_state(first.state(12))
    name, lost = lab.lose("code", 1)
    with pytest.raises(jd.DataError, match=f"{name}.*seen.*lost"):
        jd.load_config("run.yaml")
    command = "seen run.yaml --state state.json --out seen-12"
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("JAXLM_DATA_CACHE", str(tmp_path / "empty"))
        assert re.search(f"{name}.*in no cache.*JAXLM_DATA_CACHE", lab.cli(command, 1))
    assert not Path("seen-12").exists()
    lab.cli(command)
    shutil.rmtree(tmp_path / "cache")  # which the later phase does not need
    keys = {"extends": "run.yaml", "after": "seen-12", "sources": {"code": {"lost": name}}}
    epoch = {*targets_in(DOCUMENTS["code"])} - {*lost}
    assert_epochs(scored(jd.load_config(keys).train, of=["code"]), epoch, before)


def test_a_lost_shard_of_windows_needs_no_cache(lab, monkeypatch, tmp_path):
    first = jd.load_config("run.yaml").train
    before = scored(first, range(12))
    save_state(first.state(12))
    name, lost = lab.lose("web", 0)
    monkeypatch.setenv("JAXLM_DATA_CACHE", str(tmp_path / "empty"))
    lab.cli("seen run.yaml --state state.json --out seen-12")
    keys = {"extends": "run.yaml", "after": "seen-12", "sources": {"web": {"lost": name}}}
    epoch = {*targets_in(DOCUMENTS["web"])} - {*lost}
    assert_epochs(scored(jd.load_config(keys).train, of=["web"]), epoch, before)


@pytest.mark.parametrize(
    ("old", "new", "folders"),
    [
        ("length: 8", "length: 16", ["web"]),
        ("length: 8", "length: 8\nseed: 1", ["web"]),
        ("path: data/web,", "path: [data/web, data/web-2],", ["web", "web-2"]),
        ("path: data/web,", "path: data/web, rows: packed,", ["web"]),
        ("weight: 0.5", "weight: 5", ["web"]),
        ("  old_news: {path: data/old_news, weight: 0.2}\n", "", ["web"]),
    ],
)
def test_a_refused_resume_says_how_to_go_on(lab, old, new, folders):
    first = jd.load_config("run.yaml").train
    state = save_state(first.state(12), "STATE.json")
    Path("run.yaml").rename("OLD.yaml")
    text = RUN.replace(old, new)
    with pytest.raises(jd.ResumeError) as refusal:
        jd.Loader(load("run.yaml", text).train, state=state)
    command, key = re.search("`jaxlm-data (.*?)`.*add `(.*?)`", str(refusal.value)).groups()
    lab.cli(command)
    got = scored(jd.Loader(load("run.yaml", text + key).train, state=state, prefetch=0), of=folders)
    epoch = targets_in(each for name in folders for each in DOCUMENTS[name])
    assert_epochs(got, epoch, scored(first, range(12)))


@pytest.mark.parametrize(
    ("staged", "key"),
    [
        ("stages: {5: {web: 1, code: 1}}", "stages"),
        ("stages_by_row: {20: {web: 1, code: 1}}", "stages_by_row"),
    ],
)
@pytest.mark.parametrize("name", ["old_news", "held"])  # a weight that changes, and a new source
def test_a_weight_that_a_past_stage_overrules_is_refused(lab, staged, key, name):
    load("base.yaml", f"{{extends: run.yaml, {staged}}}")
    lab.stop("base.yaml", 12)
    keys = {"extends": "base.yaml", "after": "seen-12"}
    weighed = keys | {"sources": {name: {"path": f"data/{name}", "weight": 9}}}
    with pytest.raises(ValueError, match=f"{name}.weight.*stage at step 12, or set {key} to null"):
        jd.load_config(weighed)
    assert scored(jd.load_config(weighed | {key: None}).train, [12], of=[name])
    keys |= {"sources": {name: {"path": f"data/{name}"}}, "stages": {12: {name: 9, "web": 1}}}
    assert scored(jd.load_config(keys).train, [12], of=[name])


def test_a_skip_that_was_planned_for_other_rows_is_refused(lab):
    spike = scored(jd.load_config("run.yaml").train, range(20, 23))
    load("base.yaml", "{extends: run.yaml, skip: [[20, 23]]}")
    lab.stop("base.yaml", 12)
    load("same.yaml", "{extends: base.yaml, after: seen-12}")
    long = "{extends: base.yaml, after: seen-12, length: 32}"
    with pytest.raises(
        ValueError, match="skip: the skip from 20 to 23.*begin it at 12 in the earl"
    ):
        load("long.yaml", long)
    load("base.yaml", "{extends: run.yaml, skip: [[12, 23]]}")
    lab.cli("seen base.yaml --state state.json --out seen-12")
    assert {*spike}.isdisjoint(scored(load("long.yaml", long).train, range(12, 15)))


@pytest.mark.parametrize(
    "keys", ["sources: {web: {documents: {drop: list.txt}}}", "exclude: {12: {web: list.txt}}"]
)
def test_a_list_of_documents_is_refused_once_their_numbers_have_moved(lab, keys):
    Path("list.txt").write_text("3\n17\n")
    load("base.yaml", f"{{extends: run.yaml, {keys}}}")
    lab.stop("base.yaml", 12)
    shutil.move("data/web-2", "data/a-web")
    later = "{extends: base.yaml, after: seen-12, sources: {web: {path: [data/web, data/a-web]%s}}}"
    with pytest.raises(ValueError, match="web.path: its shards have moved.*sort: false"):
        load("later.yaml", later % "")
    got = {*scored(load("later.yaml", later % ", sort: false").train)}
    assert got.isdisjoint(DOCUMENTS["web"][3] + DOCUMENTS["web"][17])
    with pytest.raises(ValueError, match="its shards have moved or gone"):
        load(
            "later.yaml", "{extends: base.yaml, after: seen-12, sources: {web: {path: data/a-web}}}"
        )
    Path("list.txt").write_text("23\n37\n")
    assert {*scored(load("later.yaml", later % "").train)}.isdisjoint(DOCUMENTS["web"][17])


def test_a_list_of_documents_before_those_that_moved_still_holds(lab):
    Path("list.txt").write_text("3\n")
    both = "path: [data/web, data/web-2], documents: {drop: list.txt}"
    load("base.yaml", f"{{extends: run.yaml, sources: {{web: {{{both}}}}}}}")
    lab.stop("base.yaml", 12)
    shutil.move("data/held", "data/web-1")
    later = "{extends: base.yaml, after: seen-12, sources: {web: {path: data/web*}}}"
    later = later.replace("data/web*", "[data/web, data/web-1, data/web-2]")
    assert {*scored(load("later.yaml", later).train)}.isdisjoint(DOCUMENTS["web"][3])


@pytest.mark.parametrize("change", ["length: 32", "steps: 400"])
def test_a_share_that_has_begun_is_not_taken_back(lab, change):
    load("base.yaml", "{extends: run.yaml, stages: {50%: {code: 1}}}")
    lab.stop("base.yaml", 120)
    with pytest.raises(ValueError, match="stages.50%: .*was step 100.*give it as `100:`"):
        load("later.yaml", f"{{extends: base.yaml, after: seen-120, {change}}}")
    pinned = "stages: {50%: null, 100: {code: 1}}"
    later = load("later.yaml", f"{{extends: base.yaml, after: seen-120, {change}, {pinned}}}").train
    assert scored(later) == scored(later, of=["code"])


def test_a_hold_out_that_has_been_trained_on_is_refused(lab):
    def config(by, more=""):
        train, held = (f"{{weights: [3, 1], part: {n}{by}}}" for n in (0, 1))
        return (
            f"{{length: 8, batch_size: 4, sources: {{web: {{path: data/web, split: {train}}}}},"
            f" evals: {{web: {{path: data/web, split: {held}}}}}{more}}}"
        )

    load("base.yaml", config(""))
    lab.stop("base.yaml", 12)
    with pytest.raises(ValueError, match="evals.web: The earlier phases have trained on at least"):
        load("later.yaml", config(", by: content", ", after: seen-12"))
    grown = "{extends: base.yaml, after: seen-12, evals: null, sources: {web: {path: %s}}}"
    (warning,) = jd.plan(load("later.yaml", grown % "[data/web, data/web-2]"))["warnings"]
    assert "may train on what was held out" in warning
    assert not jd.plan(load("later.yaml", grown % "data/web"))["warnings"]


def test_an_evaluation_set_loses_the_shards_that_training_has(lab):
    parts = "sources: {web: {subset: 0-0.5}}, evals: {web: {path: data/web, subset: 0.5-1}}"
    held = scored(load("base.yaml", f"{{extends: run.yaml, {parts}}}").evals["web"])
    lab.stop("base.yaml", 12)
    name, lost = lab.lose("web", 2)
    later = load(
        "later.yaml",
        f"{{extends: base.yaml, after: seen-12, sources: {{web: {{lost: [{name}]}}}}}}",
    )
    assert {*scored(later.evals["web"])} == {*held} - {*lost} != {*held}
    assert [Path(path).name for path in jd.plan(later)["sources"]["web"]["lost"]] == [name]


def test_plan_warns_when_an_inherited_stage_leaves_a_new_source_out(lab):
    load("base.yaml", "{extends: run.yaml, stages: {100: {web: 1, code: 1}}}")
    lab.stop("base.yaml", 12)
    new = "{extends: base.yaml, after: seen-12, sources: {new: {path: data/web-2, weight: 0.1}}}"
    warnings = jd.plan(load("later.yaml", new))["warnings"]
    assert "The new source 'new' gets no rows from step 100. Name it in that stage." in warnings


def test_a_nested_weight_behind_a_stage_is_refused(lab):
    web = "{weight: 1, sources: {a: {path: data/web, weight: 1}, b: {path: data/web-2, weight: 1}}}"
    base = "{length: 8, batch_size: 4, steps: 50, sources: {web: %s}, stages: {5: %s}}"
    later = "{extends: base.yaml, after: seen-12, sources: {web: {sources: {a: {weight: 9}}}}}"
    load("base.yaml", base % (web, "{web/a: 1, web/b: 2}"))
    lab.stop("base.yaml", 12)
    with pytest.raises(ValueError, match="web.sources.a.weight: this key has no effect"):
        load("later.yaml", later)
    load("base.yaml", base % (web, "{web: 1}"))
    lab.stop("base.yaml", 12)
    assert jd.plan(load("later.yaml", later))["sources"]["web/a"]["share"] > 0.85
