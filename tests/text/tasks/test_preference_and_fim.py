"""Preferences and fill-in-the-middle."""

import collections
import json
import re

import pytest

import jaxlm_data as jd
from jaxlm_data.cli import main
from tests.helpers import all_documents, folder_bytes, hub_tokenizer
from tests.text.chat.test_templates import SIMPLE, masks
from tests.text.templates import chat, said

decode = jd.load_tokenizer("bytes").decode
GOOD, BAD = said("assistant", "yes"), said("assistant", "no")


def sides(record, **options):
    """Returns the prompt and the answer of each side."""
    found = []
    for corpus in jd.tokenize([record], "bytes", task="preference", **options):
        count = masks(corpus)[0].count(0)
        assert not any(masks(corpus)[0][:count])
        found += [decode(corpus[:count]), decode(corpus[count:])]
    return found


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"prompt": "So is", "chosen": " it so.", "rejected": " its end."}, {}),
        ({"chosen": "So is it so.", "rejected": "So is its end."}, {}),
        ({"a": "So is it so.", "b": "So is its end.", "prompt": "?"}, {"field": "a,b"}),
        ({"q": "So", "a": " it so.", "b": " its end."}, {"prompt": "{q} is", "field": "a,b"}),
    ],
)
def test_preferences_in_text_are_split_into_prompt_and_answers(record, options):
    assert sides(record, **options) == ["So is", " it so.<EOS>", "So is", " its end.<EOS>"]


@pytest.mark.parametrize("prompt", [None, "c", chat(*"abc")])
@pytest.mark.parametrize("repeats", [False, True])
def test_preferences_in_messages_are_split_into_prompt_and_answers(prompt, repeats):
    before = chat(*"abc") if repeats or prompt is None else []
    record = {"prompt": prompt, "chosen": [*before, GOOD], "rejected": [*before, BAD]}
    earlier = "" if prompt == "c" and not repeats else "<user>a;<assistant>b;"
    head = f"{earlier}<user>c;<assistant>"
    assert sides(record, template=SIMPLE) == [head, "yes;", head, "no;"]


def test_text_goes_through_a_template_or_roles_that_are_asked_for():
    record = {"prompt": "q", "chosen": "yes", "rejected": "no"}
    assert sides(record, template=SIMPLE)[:2] == ["<user>q;<assistant>", "yes;"]
    roles = {"user": ("U:", ";"), "assistant": ("A:", ".")}
    assert sides(record, roles=roles)[2:] == ["U:q;A:", "no.<EOS>"]


def test_messages_go_through_the_tokenizers_own_template():
    tokenizer = hub_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    record = {"prompt": chat("q"), "chosen": [GOOD], "rejected": [BAD]}
    for side, answer in zip(
        jd.tokenize([record], tokenizer, task="preference"), (GOOD, BAD), strict=True
    ):
        alone = jd.tokenize([{"messages": [*chat("q"), answer]}], tokenizer, task="chat")
        assert (all_documents(side), masks(side)) == (all_documents(alone), masks(alone))


def test_a_bad_record_is_skipped_on_both_sides(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxlm_data.text.inputs.base.LONGEST", 200)
    records = [{"prompt": str(i), "chosen": "a", "rejected": "b"} for i in range(5)]
    records[1]["chosen"], records[3]["rejected"] = None, "long" * 51
    (tmp_path / "in.json").write_text(json.dumps(records))
    command = ["prepare", "in.json", "--task", "preference", "--tokenizer", "bytes", "--skip-bad"]
    assert main([*command, "--out", "out"]) == 0 and "2 skipped bad" in capsys.readouterr().out
    for side, answer in [("chosen", "a"), ("rejected", "b")]:
        assert decode(jd.Corpus(f"out/{side}")[:]) == "".join(
            f"{i}{answer}<EOS>" for i in (0, 2, 4)
        )
    assert main([*command, "--preview", "1"]) == 0
    assert re.findall(r"(\w+): 3 tokens", capsys.readouterr().out) == ["chosen", "rejected"]


def restored(ids, decode, markers, eos):
    """Returns a document's form and its three parts."""
    assert ids.pop() == eos
    if ids[0] != markers[0]:
        return "whole", [decode(ids)]
    suffix_at, middle_at = ids.index(markers[1]), ids.index(markers[2])
    parts = ids[1:suffix_at], ids[middle_at + 1 :], ids[suffix_at + 1 : middle_at]
    return "psm" if parts[0] else "spm", [decode(part) for part in parts]


def test_fim_cuts_between_characters_and_loses_none():
    texts = [f"{i:04}é日🙂" * 9 for i in range(2000)]
    options = {"task": "fim", "fim_tokens": (300, 301, 302), "fim_rate": 0.8, "spm_rate": 0.25}
    corpus, forms, middles = jd.tokenize(texts, "bytes", **options), collections.Counter(), []
    for text, ids in zip(texts, all_documents(corpus), strict=True):
        form, parts = restored(ids, lambda ids: bytes(ids).decode(), (300, 301, 302), 256)
        assert "".join(parts) == text
        forms[form] += 1
        middles += [len(parts[1])] if form == "psm" else []
    assert 340 < forms["whole"] < 460 and 370 < forms["spm"] < 500
    assert 19.5 < sum(middles) / len(middles) < 22.5  # a third of the 63 characters
    assert list(jd.tokenize(texts, "bytes", **options, seed=1)) != list(corpus)


def test_fim_adds_no_space_under_sentencepiece():
    tokenizer = hub_tokenizer("google-t5/t5-small")
    names, texts = (
        [f"<extra_id_{i}>" for i in range(3)],
        [f"word {i} of them all" for i in range(99)],
    )
    corpus = jd.tokenize(texts, tokenizer, task="fim", fim_tokens=names, fim_rate=1, spm_rate=0)

    def spelled(ids):
        return "".join(tokenizer.pieces(ids)).replace("▁", " ")

    for text, ids in zip(texts, all_documents(corpus), strict=True):
        _, parts = restored(ids, spelled, (32099, 32098, 32097), 1)
        assert "".join(parts).split() == text.split()


def test_fim_keeps_an_unknown_character_at_a_cut():
    tokenizer, texts = hub_tokenizer("google-t5/t5-small"), [f"{i}日{i}" for i in range(99)]
    options = {"fim_tokens": [32099, 32098, 32097], "fim_rate": 1, "ignore": "<unk>"}
    corpus = jd.tokenize(texts, tokenizer, task="fim", **options)
    assert list(corpus).count(tokenizer.unknown_id) == 99


def test_fim_is_the_same_however_the_job_is_divided(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("".join(f"line number {i}\n" for i in range(200)))
    command = ["prepare", "in.txt", "--task", "fim", "--tokenizer", "bytes", "--fim-tokens"]
    command += ["70000", "70001", "70002", "--seed", "3", "--documents", "line"]
    assert main([*command, "--out", "whole"]) == 0
    for workers in "12":
        assert (
            main([*command, "--out", workers, "--shard-size", "0.001", "--workers", workers]) == 0
        )
    assert folder_bytes(tmp_path / "1") == folder_bytes(tmp_path / "2")
    assert list(jd.Corpus("2")) == list(jd.Corpus("whole")) and max(jd.Corpus("2")) == 70002
    assert main([*command, "--out", "whole", "--fim-rate", "1"]) == 1  # another job
    with pytest.raises(ValueError, match='task="fim" needs fim_tokens= with three'):
        jd.tokenize(["a"], "bytes", task="fim", fim_tokens=[1, 1, 2])


@pytest.mark.parametrize("options", [{}, {"template": SIMPLE}])
def test_a_preference_whose_prompt_has_another_name_is_refused(options):
    record = {"question": "q", "chosen": "yes", "rejected": "no"}
    with pytest.raises(jd.DataError, match="no prompt.*question,chosen,rejected"):
        sides(record, **options)
    assert "q" in sides(record, field="question,chosen,rejected", **options)[0]


def test_preferences_may_have_no_prompt_if_they_say_so():
    record = {"prompt": "", "chosen": "yes", "rejected": "no"}
    assert sides(record) == ["", "yes<EOS>", "", "no<EOS>"]


@pytest.mark.parametrize("prompt", ["q", chat("q")])
@pytest.mark.parametrize(
    ("before", "head"),
    [([said("system", "s"), *chat("q")], "<system>s;<user>q;"), (chat("So, q"), "<user>So, q;")],
)
def test_a_prompt_that_the_answers_hold_is_not_asked_twice(prompt, before, head):
    record = {"prompt": prompt, "chosen": [*before, GOOD], "rejected": [*before, BAD]}
    assert sides(record, template=SIMPLE)[:2] == [f"{head}<assistant>", "yes;"]


def test_preferences_are_read_from_strings_of_json_and_nested_fields():
    tokenizer = hub_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")

    def ids(record, **options):
        return list(map(list, jd.tokenize([record], tokenizer, task="preference", **options)))

    record = {"prompt": chat("q"), "chosen": [GOOD], "rejected": [BAD]}
    assert ids({name: json.dumps(turns) for name, turns in record.items()}) == ids(record)
    assert ids({"r": record}, field="r.prompt,r.chosen,r.rejected") == ids(record)


def test_a_templates_own_system_turn_is_not_scored_before_a_first_answer():
    tokenizer = hub_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    record = {"prompt": "", "chosen": [GOOD], "rejected": [BAD]}
    chosen, _ = jd.tokenize([record], tokenizer, task="preference")
    scored = chosen[:][chosen.read("loss_mask", slice(None)) == 1]
    assert tokenizer.decode(scored) == "yes<|im_end|>\n"
