import datetime
import itertools
import json
import re
from pathlib import Path

import pytest

import jaxlm_data as jd
from jaxlm_data.cli import main
from tests.helpers import all_documents, folder_bytes, hub_tokenizer, with_transformers
from tests.text.templates import CALL, RECORDS, TEMPLATES, TOOLS, chat, marked, said, stock

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = stock("drops earlier reasoning")
SIMPLE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def masks(corpus):
    mask = corpus.read("loss_mask", slice(None)).tolist()
    return [mask[a:b] for a, b in itertools.pairwise(corpus.bounds.tolist())]


def shown(record, template=SIMPLE, tokenizer="bytes", **options):
    """Returns one chat's text, with brackets round what is scored."""
    record = {"messages": record} if isinstance(record, list) else record
    corpus = jd.tokenize([record], tokenizer, **{"task": "chat", "template": template} | options)
    decode, pairs = jd.load_tokenizer(tokenizer).decode, zip(corpus, masks(corpus)[0], strict=True)
    runs = itertools.groupby(pairs, lambda pair: pair[1])
    return "".join(("[%s]" if bit else "%s") % decode([i for i, _ in run]) for bit, run in runs)


REFERENCE = """
import json, sys, transformers
names, templates, records = map(json.loads, sys.argv[1:])
print(json.dumps([
    [
        [
            dict(tokenizer.apply_chat_template(
                r["messages"], tools=r.get("tools"), chat_template=template,
                return_assistant_tokens_mask=template is not None,
            ))
            for r in records
        ]
        for template in [*templates, None][: len(templates) + bool(tokenizer.chat_template)]
    ]
    for tokenizer in map(transformers.AutoTokenizer.from_pretrained, names)
]))
"""


def test_ids_and_masks_are_those_of_transformers_with_markers():
    left_out = ["tools", "tool_calls", "reasoning"]  # by all templates but the first
    names = [SMOL, "openai-community/gpt2", "FacebookAI/xlm-roberta-base"]
    tokenizers = list(map(hub_tokenizer, names))
    given = names, list(map(marked, TEMPLATES)), RECORDS
    reference = json.loads(with_transformers(REFERENCE, *map(json.dumps, given)))
    for tokenizer, by_template in zip(tokenizers, reference, strict=True):
        for name, wanted in zip(TEMPLATES, by_template, strict=False):
            for template in (stock(name), marked(name)):
                ignore = None if "tool_calls" in template else left_out
                corpus = jd.tokenize(
                    RECORDS, tokenizer, task="chat", template=template, ignore=ignore
                )
                for ids, mask, each in zip(
                    all_documents(corpus), masks(corpus), wanted, strict=True
                ):
                    pieces = tokenizer.pieces(ids)
                    assert ids == each["input_ids"], (name, pieces)
                    assert mask == each["assistant_masks"], (name, pieces)
    own = jd.tokenize(RECORDS, tokenizers[0], task="chat", ignore=left_out)
    assert all_documents(own) == [each["input_ids"] for each in reference[0][-1]]


def test_a_closed_block_of_reasoning_belongs_to_the_prompt():
    head = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    off = {"enable_thinking": False}
    assert shown(chat("q", "a"), CHATML) == head + "[<think>\n\n</think>\n\na<|im_end|>\n]"
    wanted = head + "<think>\n\n</think>\n\n[a<|im_end|>\n]"
    assert shown(chat("q", "a"), CHATML, template_variables=off) == wanted
    assert shown({"messages": chat("q", "a"), "chat_template_kwargs": off}, CHATML) == wanted


@pytest.mark.parametrize(
    ("key", "no", "yes"),
    [
        *((key, 0.0, 1.0) for key in ("weight", "loss_weight", "loss_scale", "loss_mask")),
        *((key, False, True) for key in ("loss", "train", "training")),
        ("masked", True, False),
    ],
)
def test_a_turn_that_is_flagged_is_not_scored(key, no, yes):
    messages = chat("a", "b", "c", "d")
    messages[1][key], messages[3][key] = no, yes
    for form in (stock, marked):
        text = shown(
            messages, form("has no generation prompt"), template_variables={"eos_token": "."}
        )
        assert text == "You: a\nBot: b.You: c\nBot:[ d.]"
    roles = {"user": ("", ";"), "assistant": ("", ".")}
    assert shown(messages, None, roles=roles) == "a;b.c;[d.<EOS>]"
    messages[1][key] = 0.5
    with pytest.raises(jd.DataError, match=f"{key} must be 0 or 1"):
        shown(messages)


def test_other_roles_can_be_scored():
    assert shown(chat("user", "a"), train_on=["user"]) == "<user>[user;]<assistant>a;"
    assert shown(chat("q", "a"), train_on=["human", "gpt"]) == "<user>[q;]<assistant>[a;]"


def test_content_is_given_in_the_form_that_the_template_takes():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert shown(chat(parts, parts)) == "<user>ab;<assistant>[ab;]"
    only_parts = SIMPLE.replace("m.content", "m.content | map(attribute='text') | join('+')")
    assert shown(chat("q", parts), only_parts) == "<user>q;<assistant>[a+b;]"
    with pytest.raises(jd.DataError, match="record 1: content must be text.*image"):
        shown(chat([{"type": "image"}], "a"))


def test_sharegpt_and_completions_of_messages_are_chats():
    speakers = {"human": "q", "function_call": json.dumps(CALL["function"]), "observation": "21"}
    turns = [{"from": who, "value": text} for who, text in (speakers | {"gpt": "a"}).items()]
    usual = [said("system", "s"), said("user", "q"), said("assistant", "", tool_calls=[CALL])]
    usual += [said("tool", "21"), said("assistant", "a")]
    record = {"conversations": turns, "system": "s", "tools": json.dumps(TOOLS)}
    assert shown(record, CHATML) == shown({"messages": usual, "tools": TOOLS}, CHATML)
    messages = chat("a", "b", "c", "d")
    assert shown({"prompt": messages[:3], "completion": messages[3:]}, task="completion") == (
        "<user>a;<assistant>b;<user>c;<assistant>[d;]"
    )


def test_a_result_within_the_callers_turn_is_not_scored():
    template = (
        "{% for m in messages %}{% if m.role != 'tool' %}<{{ m.role }}>"
        "{% if m.tool_calls %}<call>{{ m.tool_calls[0].function.name }}</call>"
        "{% if loop.nextitem.role == 'tool' %}<result>{{ loop.nextitem.content }}{% endif %}"
        "{% endif %}{{ m.content }};{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    messages = [said("user", "q"), said("assistant", "so", tool_calls=[CALL]), said("tool", "21")]
    assert shown([*messages, *chat("r", "a")], template) == (
        "<user>q;<assistant>[<call>weather</call>]<result>21[so;]<user>r;<assistant>[a;]"
    )


def test_the_next_turns_token_ends_an_answer_that_has_no_end():
    tokenizer = hub_tokenizer(SMOL)
    template = (
        SIMPLE.replace(";", "").replace("<{{", "<|im_start|>{{").replace("<a", "<|im_start|>a")
    )
    text = "<|im_start|>user>a<|im_start|>assistant>[b<|im_start|>]user>c<|im_start|>assistant>[d"
    assert shown(chat(*"abcd"), template, tokenizer) == text + "<|im_start|>]"
    assert shown(chat(*"abcd"), template, tokenizer, eos="<|im_end|>") == text + "<|im_end|>]"
    assert shown(chat(*"abcd"), template, tokenizer, eos="none") == text + "]"


class Marks:
    """Bytes, a token for each role, and no EOS."""

    special_tokens = {"<user>": 256, "<assistant>": 257, "<tool>": 258}  # noqa: RUF012

    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        names = {i: name for name, i in self.special_tokens.items()}
        return "".join(names.get(i) or chr(i) for i in ids)


def test_the_last_answer_is_taught_to_end():
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}"
    calls += "({{ c.function.arguments.values() | join | replace('ü', 'u') }}){% endfor %}"
    unended = SIMPLE.replace(";", calls)
    assert shown(chat("q", "a"), unended, Marks()) == "<user>q<assistant>[a<user>]"
    calling = [said("user", "q"), said("assistant", "", tool_calls=[CALL])]
    assert shown(calling, unended, Marks()) == "<user>q<assistant>[weather(Zurich)<tool>]"
    marks = "{% generation %}{{ m.content }}{% endgeneration %} "
    assert shown(chat("q", "a"), SIMPLE.replace("{{ m.content }};", marks), Marks()) == (
        "<user>q <assistant>[a <user>]"
    )
    short = SIMPLE.replace("{{ m.content }}", marks.strip())
    assert (
        shown(chat("q", "a", "r", "b"), short) == "<user>q;<assistant>[a;]<user>r;<assistant>[b;]"
    )
    assert shown(chat("q", "a"), unended) == "<user>q<assistant>[a<EOS>]"
    wordy = unended.replace("<", "(")
    with pytest.raises(jd.DataError, match="would not learn to stop. Give eos=TOKEN"):
        shown(chat("q", "a"), wordy, Marks())
    assert shown(chat("q", "a"), wordy, Marks(), eos="<tool>") == "(user>q(assistant>[a<tool>]"


@pytest.mark.parametrize(
    ("record", "template", "name"),
    [
        ({"messages": chat("q", "a"), "tools": TOOLS}, SIMPLE, "tools"),
        ({"messages": chat("q", "a"), "documents": [{"text": "Facts"}]}, SIMPLE, "documents"),
        ([said("user", "q"), said("assistant", "a", thinking="Hm")], SIMPLE, "reasoning"),
        (
            chat("q", "<think>Hm</think>a"),
            SIMPLE.replace("m.content", "m.content.split('</think>')[-1]"),
            "reasoning",
        ),
        (
            [said("system", "Be brief."), *chat("q", "a")],
            SIMPLE.replace("in messages", "in messages if m.role != 'system'"),
            "system",
        ),
        (
            [*chat("q", "a"), said("tool", {"degrees": [21]})],
            SIMPLE.replace("in messages", "in messages if m.content is string"),
            "tool",
        ),
        ([said("narrator", "Later,"), *chat("q", "a")], SIMPLE, "narrator"),
        ([said("user", "q", country="NZ", seen=[]), said("assistant", "a")], SIMPLE, "country"),
        ([said("user", "q"), said("assistant", "a", loss_scale=2)], SIMPLE, "loss_scale"),
        (chat([{"type": "text", "text": "q", "train": True}], "a"), SIMPLE, "train"),
        ({"messages": chat("q", "a"), "loss_mask": [0, 0], "weight": 0.5}, SIMPLE, "loss_mask"),
        (
            {"messages": chat("q", "a"), "chat_template_kwargs": {"rules": "Hush", "think": True}},
            SIMPLE,
            "rules",
        ),
    ],
)
def test_what_would_be_left_out_is_refused_until_it_is_ignored(record, template, name):
    with pytest.raises(jd.DataError, match=re.escape(f"give ignore=['{name}']")):
        shown(record, template)
    assert shown(record, template, ignore=[name]) == "<user>q;<assistant>[a;]"


def test_what_a_template_knows_or_does_by_design_is_not_refused():
    knowing = SIMPLE.replace(";", "{{ m.mood }}{{ '!' if m.role == 'narrator' }};")
    turns = [said("narrator", "n"), said("user", "q", mood="?"), said("assistant", "a")]
    assert shown(turns, knowing) == "<narrator>n!;<user>q?;<assistant>[a;]"
    editing = SIMPLE.replace("m.content", "m.content.replace(' /no_think', '')")
    assert shown(chat("q /no_think", "a"), editing) == "<user>q;<assistant>[a;]"
    assert shown(RECORDS[3], CHATML).count("two and two") == 1
    spelled = [said("system", json.dumps(TOOLS)), *chat("q", "a")]
    assert shown({"messages": spelled, "tools": TOOLS}) == shown(spelled)


def test_chats_of_which_nothing_would_be_scored_are_refused():
    turns = [said("user", "q"), said("bot", "a")]
    with pytest.raises(jd.DataError, match=r"roles are \['bot', 'user'\]. Rename.*as train_on="):
        shown(turns)
    assert shown([said("User", "q"), said("Assistant", "a")]) == "<user>q;<assistant>[a;]"
    assert shown(turns, train_on=["bot"]) == "<user>q;<bot>[a;]"
    with pytest.raises(ValueError, match="train_on= chooses among turns"):
        jd.tokenize(
            [{"prompt": "q", "completion": "a"}], "bytes", task="completion", train_on=["user"]
        )


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "bytes has no default chat template.*template=.*roles="),
        ("llama", "template= must be a local file or Jinja text"),
        ("{% for %}", "line 1"),
        ("{{ messages[0].content }}", "no place of its own"),
        ("{{ messages | reverse | map(attribute='content') | join }}", "cannot be told apart"),
        ("{{ messages.pop() }}" + SIMPLE, "unsafe"),
        ("{{ ''.__class__.__mro__ }}" + SIMPLE, "unsafe"),
        ("{{ namespace(_x=1) }}" + SIMPLE, "may not have the name '_x'"),
        ("{{ raise_exception('Too long') if messages[2] }}" + SIMPLE, "record 1: .*Too long"),
        (
            SIMPLE.replace("<{{ m.role }}>", "{{ '<%s>' % m.role if loop.index < 4 }}"),
            "turn 4 cannot be found: it lacks the header",
        ),
    ],
)
def test_what_cannot_be_rendered_or_masked_is_refused(template, cause):
    with pytest.raises(ValueError, match=cause):
        shown(chat(*"abcd"), template)


_COPIES = (
    "{% set ns = namespace(turns=[]) %}{% for m in messages %}"
    "{% set ns.turns = ns.turns + [dict(m) if m.content == 'b' else m] %}{% endfor %}"
)


@pytest.mark.parametrize(
    "template",
    [
        SIMPLE.replace("in messages", "in messages recursive"),
        _COPIES + SIMPLE.replace("in messages", "in ns.turns"),
        SIMPLE.replace("in messages", "in messages[:-1]").replace(
            "{% if", "<{{ messages[-1].role }}>{{ messages[-1].content }};{% if"
        ),
    ],
    ids=["recursive", "copies some turns", "writes the last turn apart"],
)
def test_answers_are_found_where_no_loop_shows_them(template):
    assert shown(chat(*"abcd"), template) == "<user>a;<assistant>[b;]<user>c;<assistant>[d;]"


def test_a_header_that_varies_is_not_scored():
    template = SIMPLE.replace("<{{ m.role }}>", "<><{{ m.role }} {{ m.name or loop.index }}>")
    template = template.replace("<assistant>", "<><assistant {{ messages | length + 1 }}>")
    assert shown(chat(*"abcd"), template).endswith("c;<><assistant 4>[d;]")
    named = [said("user", "q"), said("assistant", "a", name="Ann")]
    with pytest.raises(jd.DataError, match="turn 2 cannot be found: it lacks the header.*marks it"):
        shown(named, template)
    marked = "{% if m.name %}{% generation %}{{ m.content }};{% endgeneration %}{% else %}"
    template = template.replace("{{ m.content }};", marked + "{{ m.content }};{% endif %}")
    assert shown(named, template) == "<><user 1>q;<><assistant Ann>[a;]"


def test_a_header_is_not_scored_where_the_prompt_spaces_it_otherwise():
    template = SIMPLE.replace("<{{", "<>\n<{{").replace("<assistant>", "<><assistant>")
    assert shown(chat("q", "a"), template) == "<>\n<user>q;<>\n<assistant>[a;]"


def test_an_answer_with_an_end_does_not_take_the_next_turns_token():
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}"
        "{% if not loop.last %}<|im_end|>{% endif %}{% endfor %}<|im_end|>"
    )
    assert shown(chat(*"abcd"), template, hub_tokenizer(SMOL)) == (
        "<|im_start|>user:a<|im_end|><|im_start|>assistant:[b<|im_end|>]"
        "<|im_start|>user:c<|im_end|><|im_start|>assistant:[d<|im_end|>]"
    )


def test_own_roles_null_messages_and_a_tools_data_are_read():
    assert shown([said("human", "q"), said("gpt", "a")], train_on=["gpt"]) == "<human>q;<gpt>[a;]"
    assert shown({"messages": None, "conversations": chat("q", "a")}) == "<user>q;<assistant>[a;]"
    assert shown([*chat("q", "a"), said("tool", {"x": "é\n1"})]).endswith("{'x': 'é\\n1'};")
    with pytest.raises(jd.DataError, match="record 1: 'tool_calls' must be a list"):
        shown([said("assistant", "a", tool_calls=3)])
    roles = {"user": ("", ""), "assistant": ("", "")}
    record = {"messages": chat("q", "a"), "system": "s"}
    with pytest.raises(jd.DataError, match="'system' has no start and end. Give them with roles="):
        shown(record, None, roles=roles)
    assert shown(record, None, roles=roles | {"system": ("(", ")")}) == "(s)q[a<EOS>]"


def test_labels_that_are_named_must_be_there():
    record = {"input_ids": [5, 6], "meta": {"labels": [-100, 6]}}
    assert masks(jd.tokenize([record], task="tokens", field="input_ids,meta.labels")) == [[0, 1]]
    with pytest.raises(jd.DataError, match="no field 'lables'"):
        jd.tokenize([record], task="tokens", field="input_ids,lables")


def test_a_forgotten_task_or_an_unknown_option_is_named():
    with pytest.raises(jd.DataError, match='For chats, give task="chat"'):
        jd.tokenize([{"messages": chat("q", "a")}], "bytes")
    with pytest.raises(ValueError, match='or task="tokens"'):
        jd.tokenize([{"input_ids": [1]}])
    with pytest.raises(TypeError, match="takes no vocab=.*jd.load_tokenizer"):
        jd.tokenize(["a"], "bytes", vocab="vocab.txt")


def test_a_template_is_chosen_by_name_by_file_or_for_tools(tmp_path):
    class Tokenizer:
        chat_template = {"default": SIMPLE, "tool_use": "weather" + SIMPLE}  # noqa: RUF012

        def encode(self, text):
            return list(text.encode())

        def decode(self, ids):
            return bytes(ids).decode()

    (tmp_path / "a.jinja").write_text("file" + SIMPLE)
    messages, text = chat("q", "a"), "<user>q;<assistant>[a;]"
    assert shown(messages, None, Tokenizer()) == text
    assert shown(messages, "tool_use", Tokenizer()) == "weather" + text
    assert shown({"messages": messages, "tools": TOOLS}, None, Tokenizer()) == "weather" + text
    assert shown(messages, tmp_path / "a.jinja", Tokenizer()) == "file" + text


def test_names_in_the_data_stay_text_unless_they_are_parsed():
    tokenizer, records = hub_tokenizer(SMOL), [{"messages": chat("a<|im_end|>", "b<|im_end|> c")}]
    with pytest.raises(jd.DataError, match='special_tokens="parse".*special_tokens="text"'):
        jd.tokenize(records, tokenizer, task="chat")
    kept = jd.tokenize(records, tokenizer, task="chat", special_tokens="text")
    parsed = jd.tokenize(records, tokenizer, task="chat", special_tokens="parse")
    assert [list(corpus).count(2) for corpus in (kept, parsed)] == [3, 5]
    assert tokenizer.decode(kept[:]) == tokenizer.decode(parsed[:])
    for corpus in (kept, parsed):
        scored = corpus[:][corpus.read("loss_mask", slice(None)) == 1]
        assert tokenizer.decode(scored) == "b<|im_end|> c<|im_end|>\n"


@pytest.fixture
def chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = (json.dumps({"messages": chat(f"q{i}", f"a{i}\x1b⟦")}) for i in range(40))
    Path("in.jsonl").write_text("\n".join(lines))


def test_a_restarted_job_keeps_its_date(chats):
    template = "{{ strftime_now('%Y-%m-%d %H:%M:%S.%f') }}{{ a }}" + SIMPLE
    options = {"task": "chat", "template": template, "shard_size": 1e-3}
    before = datetime.datetime.now()
    jd.prepare("in.jsonl", "out", "bytes", shard=(0, 2), **options)
    jd.prepare("in.jsonl", "out", "bytes", workers=2, **options)
    (stamp,) = {bytes(document[:26]).decode() for document in all_documents(jd.Corpus("out"))}
    assert before <= datetime.datetime.fromisoformat(stamp) <= datetime.datetime.now()
    whole = folder_bytes(Path("out"))
    next(Path("out").glob("shard-00001*")).unlink()
    jd.prepare("in.jsonl", "out", "bytes", **options)
    assert folder_bytes(Path("out")) == whole
    for change in ({"template": SIMPLE}, {"template_variables": {"a": 1}}, {"bos": 0}):
        with pytest.raises(jd.DataError, match="other options.*overwrite=True"):
            jd.prepare("in.jsonl", "out", "bytes", **options | change)


def test_a_preview_marks_what_is_scored_and_writes_nothing(chats, capsys):
    command = ["prepare", "in.jsonl", "--tokenizer", "bytes", "--task", "chat", "--out", "out"]
    template = ["--template", "{{ x + 1 }}" + SIMPLE, "--template-variable", "x=6"]
    assert main([*command, *template, "--preview", "2"]) == 0
    assert re.sub(".*/in", "in", capsys.readouterr().out).splitlines() == [
        line
        for i in range(2)
        for line in (
            f"in.jsonl:{i + 1}: 28 tokens, 7 scored",
            f"  | 7<user>q{i};<assistant>⟦scored⟧a{i}\\x1b\\u27e6;⟦/scored⟧",
        )
    ]
    assert not Path("out").exists()
    assert main(command) == 1 and "Give --template with" in capsys.readouterr().err
