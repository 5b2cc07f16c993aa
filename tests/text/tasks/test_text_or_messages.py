"""Messages in a string of JSON become turns or are refused, and are text only on request."""

import csv
import json

import pytest

import jaxlm_data as jd
from tests.helpers import all_documents, hub_tokenizer
from tests.text.chat.test_templates import SMOL
from tests.text.templates import chat, said

ASKED, ANSWERED = json.dumps(chat("q")), json.dumps(chat("q", "GOLD"))
ANSWERS = {
    "prompt": {},
    "completion": {"completion": "a"},
    "preference": {"chosen": "a", "rejected": "b"},
}
each_task = pytest.mark.parametrize("task", ANSWERS)


@pytest.fixture(scope="module")
def smol():
    return hub_tokenizer(SMOL)


def decoded(corpus):
    """Returns each document's text, after the system turn that SmolLM2's template adds."""
    texts = map(jd.load_tokenizer(corpus).decode, all_documents(corpus))
    return [text.split("Hugging Face<|im_end|>\n")[-1] for text in texts]


def run(task, prompts, tokenizer, others=None, **options):
    records = [{"prompt": prompt} | ANSWERS[task] | (others or {}) for prompt in prompts]
    made = jd.tokenize(records, tokenizer, task=task, **options)
    return decoded(made[0] if task == "preference" else made)


def as_chat(task, question="q"):
    answer = "" if task == "prompt" else "a<|im_end|>\n"
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}"


def as_text(task, prompt):
    return prompt if task == "prompt" else f"{prompt}a<|im_end|>"


@each_task
def test_json_messages_beside_text_are_a_chat(task, smol):
    assert run(task, [ASKED, "r"], smol) == [as_chat(task), as_chat(task, "r")]
    assert run(task, [ASKED], smol, ignore="json_in_text") == [as_text(task, ASKED)]
    in_turn = run(task, [ASKED], smol, ignore="json_in_text", template="default")
    assert in_turn == [as_chat(task, ASKED)]


@each_task
@pytest.mark.parametrize("later", [ASKED, chat("q")], ids=["string", "list"])
def test_messages_after_text_are_refused(task, later, smol):
    with pytest.raises(jd.DataError, match="2: .*'prompt' holds messages.*template=\"default\""):
        run(task, ["r", later], smol)
    chats = run(task, ["r", later], smol, template="default")
    assert chats == [as_chat(task, "r"), as_chat(task)]


@each_task
@pytest.mark.parametrize("prompts", [["r", ASKED], ["r", repr(chat("q"))], [repr(chat("q"))]])
def test_a_string_may_be_kept_as_text(task, prompts, smol):
    with pytest.raises(jd.DataError, match=r"ignore=\['json_in_text'\]"):
        run(task, prompts, smol)
    assert run(task, prompts, smol, ignore="json_in_text") == [as_text(task, p) for p in prompts]


@pytest.mark.parametrize(("task", "name"), [("completion", "completion"), ("preference", "chosen")])
def test_an_answer_in_json_after_text_is_refused(task, name):
    plain = {"prompt": "q"} | ANSWERS[task]
    records = [plain, plain | {name: json.dumps([said("assistant", "a")])}]
    with pytest.raises(jd.DataError, match=f"2: the field '{name}' holds messages"):
        jd.tokenize(records, "bytes", task=task)
    if task == "completion":  # where it may be meant as text, also in the first record
        with pytest.raises(jd.DataError, match="1: the field 'completion'.*json_in_text"):
            jd.tokenize(records[1:], "bytes", task=task)
        taught = jd.tokenize(records[1:], "bytes", task=task, ignore="json_in_text", eos="none")
        assert bytes(taught[1:].tolist()).decode() == records[1][name]


@each_task
@pytest.mark.parametrize("template", [None, "default"])
def test_messages_do_not_go_into_a_format(task, template, smol):
    options, others = {"prompt": "{x} Think.", "template": template}, {"x": ASKED}
    with pytest.raises(jd.DataError, match="'x' holds messages, but prompt= takes text.*field="):
        run(task, [""], smol, others, **options)
    assert run(task, [""], smol, others, field=["x", *ANSWERS[task]]) == [as_chat(task)]
    wanted = (as_chat if template else as_text)(task, f"{ASKED} Think.")
    assert run(task, [""], smol, others, ignore="json_in_text", **options) == [wanted]


@each_task
def test_a_blank_first_row_does_not_decide(task, smol, tmp_path):
    names, answers = ["prompt", *ANSWERS[task]], list(ANSWERS[task].values())
    rows = [["id", *names], [0, *[""] * len(names)], [1, ASKED, *answers]]
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    jd.prepare(tmp_path / "a.csv", tmp_path / "out", smol, task=task)
    corpus = jd.Corpus(tmp_path / "out" / ("chosen" if task == "preference" else ""))
    assert decoded(corpus)[1] == as_chat(task)


@pytest.mark.parametrize("template", [None, "default"])
def test_json_lines_in_a_text_file_are_no_prompts(template, smol, tmp_path):
    line, path = json.dumps({"prompt": "q", "answer": "GOLD"}), tmp_path / "a.txt"
    path.write_text(f"{line}\n{line}\n")

    def prepared(name, **options):
        jd.prepare(path, tmp_path / name, smol, task="prompt", template=template, **options)
        return decoded(jd.Corpus(tmp_path / name))[0]

    for documents in ("line", "file"):
        with pytest.raises(jd.DataError, match='object in JSON.*format="jsonl".*json_in_text'):
            prepared(documents, documents=documents)
    form = as_chat if template else as_text
    assert prepared("records", format="jsonl") == form("prompt", "q")
    assert prepared("text", ignore="json_in_text") == form("prompt", line)


def test_a_bare_string_of_messages_is_a_chat(smol):
    with pytest.raises(jd.DataError, match="ends in an answer"):
        jd.tokenize([ANSWERED], smol, task="prompt")
    corpus = jd.tokenize([ANSWERED], smol, task="prompt", ignore="last_answer")
    assert decoded(corpus) == [as_chat("prompt")]
