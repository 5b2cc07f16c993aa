"""Each input format, as other libraries write it."""

import bz2
import csv
import gzip
import json
import lzma
import struct
import tempfile

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import jaxlm_data as jd
from jaxlm_data.cli import main
from jaxlm_data.text.fields import field
from jaxlm_data.text.inputs.discover import FORMATS
from jaxlm_data.text.inputs.records import ReadOptions
from jaxlm_data.text.inputs.sources import Wanted, open_reader
from tests.helpers import all_documents, array_record, example, traced

TEXTS = ["héllo", 'a, "b";\tc\r\n\nd', " ] } [ \\", "😀" * 9]
RECORDS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
MANY = [f"text {n} " * (1 + n % 5) for n in range(600)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def texts(inputs, **options):
    out = tempfile.mkdtemp(dir=".")
    jd.prepare(inputs, out, "bytes", eos="none", **options)
    return [bytes(document).decode() for document in all_documents(jd.Corpus(out))]


def records(path, fields=None, optional=(), size=1 << 30, tags=False):
    options = ReadOptions(None, "line", "utf-8", False, fields, optional)
    reader = open_reader(path, options, Wanted(tags, False, None))
    return [record for piece in reader.cut(size) for _, record in reader.records(piece)]


def test_the_command_knows_every_format(capsys):
    with pytest.raises(SystemExit):
        main(["prepare", "--help"])
    listed = capsys.readouterr().out.partition("--format {")[2].partition("}")[0]
    assert sorted(listed.split(",")) == sorted(FORMATS)


@pytest.mark.parametrize("read", [1, 7, 1 << 20])
@pytest.mark.parametrize("style", [{}, {"indent": 2, "ensure_ascii": False}])
def test_json_arrays(monkeypatch, read, style):
    monkeypatch.setattr("jaxlm_data.text.inputs.json_records._READ", read)
    given = [record | {"more": [-1.5e300, None, True, float("-inf")]} for record in RECORDS]
    text = json.dumps(given, **style)
    assert records(save("a.json", text)) == given
    assert records(save("a.jsonl", gzip.compress(f"\n{text}\n".encode("utf-16")))) == given
    assert records(save("a.json", "".join(json.dumps(r, indent=1) for r in given))) == given
    assert texts(save("a.json", json.dumps(TEXTS, **style))) == TEXTS


def test_faults_in_json_arrays(monkeypatch):
    monkeypatch.setattr("jaxlm_data.text.inputs.json_records._READ", 5)
    text = json.dumps(RECORDS, indent=1)
    for stop in range(2, len(text)):
        with pytest.raises(jd.DataError, match=r"a.json:\d+, column \d+: .*record"):
            records(save("a.json", text[:stop]))
    broken = text.replace('"id": 3', '"id": x')
    with pytest.raises(json.JSONDecodeError) as known:
        json.loads(broken)
    place = f"a.json:{known.value.lineno}, column {known.value.colno}: record 4"
    with pytest.raises(jd.DataError, match=place):
        texts(save("a.json", broken), skip_bad=True)
    save("a.json", b'[{"text": "a"}, 12345678, {"text": "\xe9"}, {}, {"text": "b"}]')
    with pytest.raises(jd.DataError, match="a.json, record 2: .*12345678"):
        texts("a.json")
    assert texts("a.json", skip_bad=True) == ["a", "", "", "", "b"]
    assert texts(save("a.json", '[1]\n{"text": "a"}\n'), skip_bad=True) == ["", "a"]
    monkeypatch.setattr("jaxlm_data.text.inputs.base.LONGEST", 50)
    with pytest.raises(jd.DataError, match="record 1 has more than 50"):
        texts(save("a.json", json.dumps(["a" * 500])))


def test_an_array_is_streamed(monkeypatch):
    monkeypatch.setattr("jaxlm_data.text.inputs.json_records._READ", 1 << 14)
    save("a.json", json.dumps([{"text": "a" * 1000}] * 5000))
    options = ReadOptions(None, "line", "utf-8", False, None)
    reader = open_reader("a.json", options, Wanted(False, False, None))
    scan = traced(lambda: sum(reader.scan(lambda _: 1)))
    assert scan.result == 5000 and scan.peak < 500_000


@pytest.mark.parametrize(("name", "delimiter"), [*(("a.csv", d) for d in ",;\t|"), ("a.tsv", "\t")])
def test_tables(name, delimiter):
    given = [*TEXTS, "long " * 50_000]
    with open(name, "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=delimiter).writerows([("n", "body"), *enumerate(given)])
    assert texts(name, field="body") == given
    with pytest.raises(jd.DataError, match=r"no column 'text'.*\['n', 'body'\]"):
        texts(name, field="text")


def test_faults_in_tables():
    save("a.csv", 'id,text\n1,"a\nb"\n\n2,c,d\n3\n4,"e"f\n,\n5,g\n')
    with pytest.raises(jd.DataError, match="a.csv:5: the row has 3 cells, and the header 2"):
        texts("a.csv")
    assert texts("a.csv", skip_bad=True) == ["a\nb", "", "", "", "", "g"]
    with pytest.raises(jd.DataError, match="a.csv:2: .*not valid CSV"):
        texts(save("a.csv", 'id,text\n1,"a\n2,b\n'), skip_bad=True)
    with pytest.raises(jd.DataError, match="more than one column 'text'"):
        texts(save("a.csv", "text,text\na,b\n"))
    with pytest.raises(jd.DataError, match='format="text" and documents=.*line'):
        texts(save("a.csv", "one, two\nthree\n"))
    assert texts("a.csv", format="text", documents="line") == ["one, two", "three"]
    assert texts(save("a.csv", "sep=;\ntext;a,b,c\nx, y;z\n")) == ["x, y"]
    assert texts(save("a.csv", 'id, text\n1, "a, b"\n')) == ["a, b"]
    assert texts(save("a.tsv", "id\ttext\n1\ta\n")) == ["id\ttext\n1\ta\n"]


def write_arrow(name, table, new, rows=50):
    with new(name, table.schema) as writer:
        writer.write_table(table, rows)
    return name


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
def test_arrow(new):
    write_arrow("a.arrow", pa.table({"n": range(600), "text": MANY}), new)
    assert texts("a.arrow") == texts("a.arrow", shard_size=0.003) == MANY
    write_arrow("b.arrow", pa.table({"text": [*MANY, None]}), new)
    with pytest.raises(jd.DataError, match="b.arrow, record 601"):
        texts("b.arrow", shard_size=0.003)
    with open("a.arrow", "rb") as file:
        whole = file.read()
    for stop in (0, 5, len(whole) // 2, len(whole) - 8):
        with pytest.raises(jd.DataError, match="b.arrow is truncated"):
            texts(save("b.arrow", whole[:stop]), skip_bad=True)
    with pytest.raises(jd.DataError, match="format=.arrow"):
        texts(save("bare", whole))
    assert texts("bare", format="arrow") == MANY


def test_columns_are_chosen_by_their_roots():
    rows = [{"meta": {"text": "a"}, "x.y": "b", "x": {"y": "c"}, "tools": [1], "other": 2}]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, "a.parquet")
    write_arrow("a.arrow", table, pa.ipc.new_stream)
    for name in ("a.parquet", "a.arrow"):
        assert (texts(name, field="meta.text"), texts(name, field="x.y")) == (["a"], ["b"])
        chosen = records(name, ["meta.text"], ["tools", "labels"])
        assert chosen == [{"meta": {"text": "a"}, "tools": [1]}] and records(name) == rows


def test_dotted_fields():
    record = {"a": {"b": 1, "c.d": [{"e": 2}, 3]}, "a.b": 4}
    assert [field(record, name) for name in ("a.b", "a.c.d.0.e", "a.c.d.-1")] == [4, 2, 3]
    for name, cause in [("a.x", r"\['a.b', 'a.c.d'\]"), ("a.c.d.2", "'a.c.d' is a list of 2")]:
        with pytest.raises(ValueError, match=cause):
            field(record, name)


def test_a_field_on_an_unknown_suffix_means_json_lines():
    line = '{"text": "a", "body": "b"}'
    assert texts(save("part-0", line), field="text") == ["a"]
    assert texts("part-0") == texts(save("a.txt", line), field="text") == [line]
    with pytest.raises(jd.DataError, match="format=.text"):
        texts(save("part-0", "words"), field="text")


@pytest.mark.filterwarnings("error::UserWarning")
def test_saved_data_sets(tmp_path):
    whole = datasets.Dataset.from_dict({"text": MANY})
    whole.save_to_disk("one", num_shards=3)
    datasets.load_from_disk("one").map(lambda row: {"text": "cached"})
    assert list(tmp_path.glob("one/cache-*.arrow"))
    assert texts("one") == texts("one/*") == texts(sorted(tmp_path.glob("one/*"))) == MANY
    state = json.loads((tmp_path / "one/state.json").read_text())
    state["_data_files"].reverse()
    save("one/state.json", json.dumps(state))
    assert texts("one") == list(datasets.load_from_disk("one")["text"]) != MANY
    (tmp_path / "one/data-00001-of-00003.arrow").unlink()
    with pytest.raises(jd.DataError, match="00001-of-00003.arrow is missing"):
        texts("one")
    datasets.DatasetDict(a=whole, b=whole.select([0])).save_to_disk("two")
    for given in ("two", "two/*", "two/*/*.arrow"):
        with pytest.raises(jd.DataError, match=r"splits \['a', 'b'\].*two/a"):
            texts(given)
    assert texts(["two/b", "two/a"]) == [MANY[0], *MANY]
    datasets.DatasetDict(train=whole).save_to_disk("three")
    assert texts("three") == MANY


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this version of datasets has no Json")
def test_values_that_datasets_keeps_as_json():
    rows = [{"messages": [{"content": "a"}, {"calls": [{"n": 1}]}]}]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    saved = datasets.Dataset.from_list(rows, features=features)
    saved.save_to_disk("saved")
    saved.to_parquet("a.parquet")
    assert records("saved") == records("a.parquet") == records(saved) == rows


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord(*items):
    parts = [part for data in items for part in (struct.pack("<Q", len(data)), data)]
    return b"".join(part + masked_crc(part) for part in parts)


def test_tfrecord():
    given = [*MANY[:60], *("x" * n for n in range(480, 500)), "y" * 3000]
    whole = tfrecord(*(example(text=text.encode(), n=[1]) for text in given))
    assert texts(save("a.tfrecord", whole)) == texts("a.tfrecord", shard_size=0.002) == given
    assert texts(save("a.tfrecords.gz", gzip.compress(whole)), shard_size=1e-4) == given
    assert texts(save("b.tfrecord", tfrecord(b"z" * 0x8B1F))) == ["z" * 0x8B1F]  # as gzip begins
    for size in (0.002, 256):
        for content, cause in [
            (whole[:-1], "is truncated"),
            (whole + whole[:5], "is truncated"),
            (whole[:-9] + b"z" + whole[-8:], "record 81 is damaged"),
            (whole + bytes(20), "record 82 is damaged"),
            (b"PAR1\x15" + whole, "a Parquet file, not a TFRecord"),
        ]:
            with pytest.raises(jd.DataError, match=cause):
                texts(save("a.tfrecord", content), skip_bad=True, shard_size=size)


def test_integer_features():
    given = {"input_ids": [0, 300, 70_000], "labels": [-100], "id": [2**62, -(2**63)], "none": []}
    save("a.tfrecord", tfrecord(example(**given)))
    array_record("a.array_record", [example(**given)])
    for name in ("a.tfrecord", "a.array_record"):
        assert records(name) == [given]
        assert records(name, ["input_ids"], ["labels"]) == [given | {"id": None, "none": None}]
    floats = bytes.fromhex("0a0f 0a0d 0a0166 1208 1206 0a04")
    assert records(save("a.tfrecord", tfrecord(floats + struct.pack("<f", 1.5)))) == [{"f": [1.5]}]


@pytest.mark.parametrize("empty", ["0a00", "0a00 1200", "1207 0a05 0a0161 1200"])
def test_an_example_without_features_is_no_text(empty):
    """The last two are SequenceExamples. "hi" and "\\n\\x02hi" parse as messages, but are text."""
    given = [example(text=b"a"), bytes.fromhex(empty), b"hi", b"\n\x02hi"]
    for name in (save("a.tfrecord", tfrecord(*given)), array_record("a.array_record", given)):
        with pytest.raises(jd.DataError, match=f"{name}, record 2: .*'text'"):
            texts(name)
        assert texts(name, skip_bad=True) == ["a", "", "hi", "\n\x02hi"]
    with pytest.raises(jd.DataError, match="record 1 has no features"):
        jd.Corpus(save("a.tfrecord", tfrecord(given[1], example(text=[1]))))


def test_a_list_of_values_with_an_unknown_field_is_not_read_in_part():
    record = example(text=b"ahi").replace(b"\x03ahi", b"\x01ahi")  # "hi" is then field 13
    with pytest.raises(jd.DataError, match="record 1: .*not a valid tf.train.Example"):
        texts(save("a.tfrecord", tfrecord(record)))


def test_a_real_tfrecord_file(shared):
    found = records(shared / "tfrecord", ["ids"], size=100_000)
    assert len(found) == 1024 and np.concatenate([r["ids"] for r in found]).min() >= 0


def test_tfds_folders(tmp_path, recwarn):
    (home := tmp_path / "c4/en/3.0.1").mkdir(parents=True)
    for name in ("dataset_info.json", "features.json", "label.labels.txt", "LICENSE"):
        (home / name).write_text('{"text": "metadata"}')
    for n in range(2):
        save(home / f"c4-train.tfrecord-0000{n}-of-00002", tfrecord(example(text=b"t%d" % n)))
    assert texts("c4") == texts(home / "*") == ["t0", "t1"]
    assert not [warning for warning in recwarn if warning.category is UserWarning]
    save(home / "c4-dev.tfrecord-00000-of-00001", tfrecord(example(text=b"v")))
    with pytest.raises(jd.DataError, match="2 splits or versions"):
        texts("c4")
    assert texts(home / "c4-train.*") == ["t0", "t1"]


def pzstd(data):
    frame = zstandard.compress(data)
    return struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("xz", lzma.compress),
        ("xz", lambda data: lzma.compress(data) + bytes(8)),
        ("bz2", bz2.compress),
        ("zst", pzstd),
    ],
)
def test_compression(suffix, compress):
    data = "".join(json.dumps({"text": text}) + "\n" for text in MANY * 4).encode()
    first, second, name = compress(data[:99]), compress(data[99:]), f"a.jsonl.{suffix}"
    assert texts(save(name, first + second), shard_size=1e-4) == MANY * 4
    for content in (first + second[:-20], first + b"?" + second[1:]):
        with pytest.raises(jd.DataError, match=f"{name} is truncated or damaged"):
            texts(save(name, content), skip_bad=True)


ANNA = {"words": ["Anna", "Berg", "#"], "spans": [[0, 2, "PER"]]}


@pytest.mark.parametrize(
    "text",
    [
        "# newdoc\n\n# id 7\n# text = Ich fahre U-Bahn\nAnna B-PER\nBerg I-PER\n# O\n",
        "# take vitamin O\nAnna\tB-PER\n#more\nBerg\tI-PER\n#\tO\n",
        "#\tsource\t[2010]\n1\tAnna\tB-PER\tO\n2\tBerg\tI-PER\tB-LOC\n3\t#\tO\tO\n",
        "# sent_id = 1\n1-2\tAB\t_\t-\n1\tAnna\tB-PER\t-\n2\tBerg\tI-PER\t-\n3\t#\tO\t-\n",
        "#\tsource\t[2010]\n1\tAnna\tB-PER\n2\tBerg\tI-PER\n3\t#\tO\n",
        "Anna \tB-PER\nBerg  \t I-PER\n#    \tO\n",
        "1-2 \tAB\t_\n1 \t Anna \tB-PER\n2 \t Berg\tI-PER\n3 \t #\tO\n",
        "0 Anna NN B-PER\n1 Berg NN I-PER\n2 # SYM O\n",
    ],
)
def test_conll_with_comments_and_numbers(text):
    assert records(save("a.conll", f"{text}\n" * 3), size=20) == [ANNA] * 3


def test_conll_words_that_look_like_comments_or_numbers():
    text = "# SYM O\n#tag NN B-X\n\n1 CD O\n\n1 CD O\n2 CD O\n\n# SYM O\n\na DT O\nb NN O\n"
    words = [record["words"] for record in records(save("a.txt", text), tags=True, size=9)]
    assert words == [["#", "#tag"], ["1"], ["1", "2"], ["#"], ["a", "b"]]
    for text, cause in [
        ("#tag\tPER\na\tO\n", "a.conll:1: a line needs a word, and a tag"),
        ("1 a B-NP B-PER\n2 b I-NP O\n", "columns 3 and 4 each hold tags"),
        ("1\ta\tDET\t_\n2\tb\tNOUN\t_\n", "no column holds tags"),
    ]:
        with pytest.raises(jd.DataError, match=cause):
            texts(save("a.conll", text), task="tags")
