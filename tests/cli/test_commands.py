import json
import re
import shlex

import numpy as np
import pytest

import jaxlm_data as jd
from jaxlm_data.cli import main
from jaxlm_data.cli.parser import make_parser
from tests.helpers import everything, h5, python

RUN = """\
length: 8
batch_size: 4
steps: 50
skip: [[3, 5]]
sources:
  web: {path: web, weight: 3, subset: 0-0.9, shuffle: false}
  tiny: {path: web, weight: 1, subset: 0-0.01}
  idle: {path: letters, weight: 0, ignore: tokenizer}
stages:
  40: {web: 1}
evals:
  held: {path: web, subset: 0.8-1, overlap: 2, overlaps_training: true}
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("ab\x1b[2J\n⟦\n" + "012345678\n" * 198 + "abcdefgh\n")
    (tmp_path / "run.yaml").write_text(RUN)

    def run(line, status=0):
        assert main(line.split()) == status
        return "".join(capsys.readouterr())

    assert "2,000 tokens, 201 documents" in run(
        "prepare text.txt --out web --tokenizer bytes --documents line"
    )
    run("prepare text.txt --out letters --tokenizer characters --eos none --documents line")
    return run


def test_what_convert_writes_is_described_by_info_and_checked_by_verify(cli, tmp_path):
    cli("convert web records --compress")
    facts = json.loads(cli("info records --json"))
    assert [facts[k] for k in ("format", "files", "tokens", "documents", "tokenizer")] == [
        "array_record",
        1,
        2000,
        201,
        "bytes",
    ]
    assert "uint16" in cli("info web") and "ok" in cli("verify records --vocab-size 257")
    for name in ("a", "b"):
        h5(tmp_path / f"bad/{name}.h5", [300])
    (tmp_path / "bad/\x1b.h5").write_text("junk")
    report = cli("verify bad --vocab-size 257", 1)
    assert len(report.splitlines()) == 3 and "\x1b" not in report
    cli("convert run.yaml frozen --to hdf5")
    batches = [batch["tokens"] for batch in jd.load_config("run.yaml").train]
    assert (everything(jd.Samples("frozen"))["tokens"] == np.concatenate(batches)).all()
    assert json.loads(cli("info frozen --json"))["rows"] == 200
    assert "columns:   tokens, targets, mask, source\n" in cli("info frozen")


@pytest.mark.parametrize(
    "line",
    [
        "info absent",
        "info web --dtype banana",
        "convert web letters",
        "convert web x --shard 2/2",
        "plan absent.yaml",
        "plan run.yaml --resume text.txt",
        "show run.yaml --step 50",
        "prepare text.txt --out x --tokenizer bytes --encoding none",
    ],
)
def test_errors_are_one_line(cli, line):
    (message,) = cli(line, 1).splitlines()
    assert message.startswith("jaxlm-data: error: ")


def test_plan_counts_what_is_delivered(cli, tmp_path):
    report, train = (
        json.loads(cli("plan run.yaml --json --plot blend.png")),
        jd.load_config("run.yaml").train,
    )
    drawn = np.concatenate([batch["source"] for batch in train])
    for part, picks in zip(
        [report, *report["stages"]], [drawn, drawn[:160], drawn[160:]], strict=True
    ):
        assert [s["drawn"] for s in part["sources"].values()] == np.bincount(
            picks, minlength=3
        ).tolist()
    tiny, held = report["sources"]["tiny"], report["evals"]["held"]["sources"]["rows"]
    assert (tiny["rows"], tiny["tokens"], tiny["padding"]) == (3, 20, 5 / 24)
    assert (
        held["padding"]
        == (everything(jd.load_config("run.yaml").evals["held"].rows)["tokens"] == 0).mean()
    )
    assert report["warnings"] == [
        "Source 'tiny' is repeated 13.3 times.",
        "Source 'idle' is never drawn.",
    ]
    assert (tmp_path / "blend.png").read_bytes().startswith(b"\x89PNG")
    assert "3 or 6" in cli("plan run.yaml --hosts 3", 1)
    (tmp_path / "state.json").write_text(json.dumps(train.state(40)))
    assert "from step 40" in cli("plan run.yaml --resume state.json --hosts 2").splitlines()[-1]
    (tmp_path / "run.yaml").write_text(RUN.replace("40:", "39:"))
    assert "weights" in cli("plan run.yaml --resume state.json", 1)


def test_plan_lists_the_exclusions(cli, tmp_path):
    assert "excluded" not in cli("plan run.yaml")
    exclude = "exclude: {20: {web: [2, 3]}, 5: {web: [1, 2], tiny: [0]}, 50: {web: [9]}}"
    (tmp_path / "run.yaml").write_text(RUN + exclude)
    report = json.loads(cli("plan run.yaml --json"))
    assert report["exclusions"] == [
        {"step": 5, "source": "web", "documents": 2},
        {"step": 5, "source": "tiny", "documents": 1},
        {"step": 20, "source": "web", "documents": 1},
    ]
    assert "The exclusion at step 50 is never reached: the run has 50 steps." in report["warnings"]
    assert "\nexcluded from step 5: 2 documents of web\n" in cli("plan run.yaml")
    unmixed = jd.Batches(jd.Windows(jd.Corpus("web"), 8).repeat(), 2, exclude={3: [7]})
    assert jd.plan(unmixed)["exclusions"] == [{"step": 3, "source": "rows", "documents": 1}]


def test_show_marks_rows_and_escapes_control_characters(cli, tmp_path):
    assert cli("show run.yaml --step 0 --row 0").splitlines() == [
        "step 0, row 0: source web, epoch 0",
        f"  {tmp_path}/web/shard-00000-of-00001.h5 tokens [0, 9)",
        "  documents: 0 1",
        "  | ab\\x1b[2J<EOS>",
        "  | ⟦next document⟧",
        "  | \\xe2",
    ]
    last = cli("show run.yaml --eval held --step 16 --row 2")
    assert "| ⟦context⟧de⟦/context⟧fgh⟦padding: 3⟧" in last
    assert " 97 98 27 " in cli("show run.yaml --step 0 --ids")


def test_commands_do_not_import_jax(cli):
    script = """if True:
        import sys
        from jaxlm_data.cli import main
        assert "numpy" not in sys.modules
        lines = "info web,verify web,convert web x,plan run.yaml,show run.yaml --step 1"
        for line in lines.split(","):
            assert main(line.split()) == 0
        print({"jax", "grain"} & sys.modules.keys())"""
    assert python("-c", script).endswith("set()\n")


@pytest.mark.parametrize(
    "command", ["prepare", "convert", "info", "verify", "plan", "show", "find"]
)
def test_the_examples_in_the_help_parse(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    examples = re.findall(r"^  jaxlm-data (.*)", capsys.readouterr().out, re.MULTILINE)
    assert {make_parser().parse_args(shlex.split(line)).command for line in examples} == {command}


def test_a_shells_star_joins_no_training_file_with_a_held_out_one(cli, tmp_path):
    (tmp_path / "d").mkdir()
    for name in ("train", "val"):
        (tmp_path / f"d/{name}.txt").write_text(name)
    assert "held-out" in cli("prepare d/train.txt d/val.txt --out a --tokenizer bytes", 1)
    assert "6 tokens" in cli("prepare d/train.txt --out b --tokenizer bytes")
    assert "10 tokens" in cli("prepare d/train* d/val* --out c --tokenizer bytes")
