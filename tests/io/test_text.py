import hashlib
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxlm_data as jd
from jaxlm_data.io import text
from jaxlm_data.io.files import LOCAL, file_at


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_names_the_encoding_and_is_dropped(encoding):
    data = "\ufeffé\r\n日\rb\n".encode(encoding)
    assert text.decode(data, "a.txt") == "é\n日\nb\n"
    assert text.decode(data, "a.txt", keep_newlines=True) == "é\r\n日\rb\n"


def test_no_encoding_is_guessed():
    assert text.marked_encoding("abcd".encode("utf-16-le")) is None
    with pytest.raises(jd.DataError, match=r"a.txt:3: this is not valid utf-8. Save it as UTF-8"):
        text.decode("a\r\nb\né".encode("latin-1"), "a.txt")
    with pytest.raises(jd.DataError, match="a.txt is not valid utf-16"):
        text.decode("ab".encode("utf-16")[:-1], "a.txt")


@given(st.lists(st.text("a\r\n\f", max_size=4)))
def test_lines_do_not_depend_on_where_the_chunks_end(chunks):
    expected = [line.encode() for line in io.StringIO("".join(chunks), newline="")]
    assert list(text.split_lines(map(str.encode, chunks), "a")) == list(enumerate(expected, 1))


def test_an_endless_line_is_refused_by_its_number():
    with pytest.raises(jd.DataError, match="a:2: a line may have 3 bytes"):
        list(text.split_lines([b"a\nbb", b"bb", b"bb"], "a", longest=3))


@pytest.mark.parametrize("data", ["{", b"\xff\xff", "[" * 10**5, "9" * 5000], ids=range(4))
def test_whatever_is_not_json_is_refused_or_gives_the_default(data):
    with pytest.raises(jd.DataError, match=r"^a.json is not valid JSON: .*\. Mend it\.$"):
        text.parse_json(data, "a.json", "Mend it.")
    assert text.try_json(data, 7) == 7


def test_json_of_the_wrong_shape_names_its_file():
    assert text.parse_json(b"[1]", "a.json", "Mend it.", list) == [1]
    with pytest.raises(jd.DataError, match="a.json must hold one JSON object. Mend it."):
        text.parse_json(b"[1]", "a.json", "Mend it.", dict)
    message = re.escape("a.json is damaged ('shards' is missing). Mend it.")
    with pytest.raises(jd.DataError, match=message), text.picking_apart("a.json", "Mend it."):
        text.try_json("{}")["shards"]


@pytest.mark.parametrize("data", [b"", b"abcdef", b"abcdefg"])
def test_a_file_is_read_in_chunks_and_hashed(tmp_path, data):
    (tmp_path / "a").write_bytes(data)
    file = file_at(LOCAL, str(tmp_path / "a"))
    assert list(file.chunks(3)) == re.findall(b".{1,3}", data)
    assert file.digest("sha1") == hashlib.sha1(data).hexdigest()
