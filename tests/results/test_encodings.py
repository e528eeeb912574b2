"""Text files read the same however they were saved."""

import codecs
import re
from pathlib import Path

import pytest

from shoal._files import decode
from shoal.errors import UsageError
from shoal.results._read import read_results
from support.logs import log

UNICODE = {
    "utf-8": b"",
    "utf-8 with a mark": codecs.BOM_UTF8,
    "utf-16-le": b"",
    "utf-16-be": b"",
    "utf-16-le with a mark": codecs.BOM_UTF16_LE,
    "utf-16-be with a mark": codecs.BOM_UTF16_BE,
    "utf-32-le with a mark": codecs.BOM_UTF32_LE,
    "utf-32-be with a mark": codecs.BOM_UTF32_BE,
}
every_encoding = pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
# Only an even number of bytes can be mistaken for UTF-16.
either_length = pytest.mark.parametrize("padding", ["", "\n"], ids=["as it is", "one byte more"])


def saved(text, encoding):
    return UNICODE.get(encoding, b"") + text.encode(encoding.split()[0])


def decoded(content):
    return decode(content, Path("file"))


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "out.log").write_bytes(content)
        return read_results(path)

    return read


@either_length
@every_encoding
@pytest.mark.parametrize(
    "text",
    [
        "a: 1\n",
        "{}\n",
        "barrier: on",
        "framework: jax  # 5 \xb5s\n",
        "host: n\u0153ud-\xe91\n",
        "collective_op: \u201csum\u201d\n",
        "op,num_gpus,bytes,time_us\nall_reduce,2,1\xa0024,5.5\n",
        "# coding: koi8-r\n# Z\xfcrich\n",
        log().replace("gpu0", "n\u0153ud-\xe9") + "# times in \xb5s\n",
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_every_character_is_kept(text, encoding, padding, request):
    if encoding in ("utf-16-le", "utf-16-be") and len(text + padding) < 5:
        request.applymarker(pytest.mark.xfail(strict=True, reason="chardet needs 10 bytes to tell UTF-16"))
    assert decoded(saved(text + padding, encoding)) == text.replace("\xa0", " ") + padding


@either_length
@pytest.mark.parametrize("encoding", UNICODE)
def test_other_scripts_are_kept(encoding, padding):
    text = "# \u96c6\u7fa4 \u0442\u0435\u0441\u0442 \U0001f680\n" + log() + padding
    assert decoded(saved(text, encoding)) == text


TABLE = "op,device,num_gpus,bytes,time_us\n" + "all_reduce,NAME,2,1024,5.5\n" * 8


@either_length
@pytest.mark.parametrize("hole", ["", "\0" * 512], ids=["whole", "with a hole"])
@pytest.mark.parametrize("name", ["\u6d4b\u8bd5", "\xe9" * 7, "\u201ca\u201d"], ids=ascii)
def test_valid_utf_8_is_never_taken_for_something_else(name, hole, padding):
    text = TABLE.replace("NAME", name) + padding
    assert decoded((text + hole).encode()) == text + " " * len(hole)


@either_length
@pytest.mark.parametrize("encoding", ["gbk", "shift_jis"])
def test_a_comment_in_an_unknown_encoding_leaves_the_rest_readable(encoding, padding):
    assert decoded(f"# \u96c6\u7fa4 \u201ca\u201d\n{TABLE}{padding}".encode(encoding)).endswith(
        TABLE + padding
    )


DEBRIS = {
    "coloured lines": lambda text: re.sub("(?m)^.+$", "\x1b[1;32m\\g<0>\x1b[0m", text),
    "coloured words": lambda text: re.sub(r"\S+", "\x1b[36m\\g<0>\x1b[0m", text),
    "a NUL on each line": lambda text: text.replace("\n", "\0\n"),
    "NULs at the start": lambda text: "\0" * 16 + text,
    "a hole near the start": lambda text: text.replace("\n", "\n" + "\0" * 4096 + "\n", 1),
    "a hole at the end": lambda text: text + "\0" * 30_000,
}


@either_length
@every_encoding
@pytest.mark.parametrize("debris", DEBRIS)
def test_colours_and_nuls_change_no_value_of_a_log(read, debris, encoding, padding, request):
    if (debris, encoding) == ("a NUL on each line", "cp1252"):
        request.applymarker(pytest.mark.xfail(strict=True, reason="the host's name loses its accent"))
    text = log().replace("gpu0", "n\u0153ud")
    assert read(saved(DEBRIS[debris](text) + padding, encoding)) == read(text.encode())


@either_length
@pytest.mark.parametrize("byte", [b"\xff", b"\x81", b"\xc3"])
@pytest.mark.parametrize("debris", DEBRIS)
def test_a_stray_byte_changes_no_value_of_a_log(read, debris, byte, padding):
    content = (DEBRIS[debris](log()) + padding).encode()
    for word in (b"minBytes", b"Avg"):
        assert read(content.replace(word, byte + word)) == read(log().encode())


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
def test_the_only_accent_may_come_at_the_end_of_a_long_file(encoding):
    text = log() * 7000 + "Z\xfcrich\n"
    assert decoded(saved(text, encoding))[-20:] == text[-20:]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (codecs.BOM_UTF8, "empty"),
        (codecs.BOM_UTF16_LE + b" \0", "empty"),
        (b"\0" * 100, "empty"),
        (b"\x7fELF\2\1\1\0" + b"\0" * 8 + b"\3\0>\0\1\0\0\0", "not a text file"),
    ],
)
def test_a_file_without_text_is_refused(content, cause):
    with pytest.raises(UsageError, match=cause):
        decoded(content)
