"""Follows every page in docs/guides/ from its text alone, in an empty folder, as a reader would.

The fenced blocks of a page are taken in order:

- A block whose paragraph before it ends like "Save this as `train.py`:" is written to that file.
- An `sh` block runs in a bash of its own, which stops at the first command that fails. Files stay for the later
  blocks; variables and background jobs do not. The block must exit with 0.
- A `text` block shows output of the latest `sh` block, with standard output and standard error together. Its lines
  must appear in that order, and other output may come between them. `...` stands for any text. Spaces and line
  breaks need not match, and a path in the folder is shown relative to it.
- Any other block, such as a fragment of Python, is ignored.

An HTML comment on the line before a block, which readers do not see, changes that:

- `<!-- exit code 3 -->`: the `sh` block must exit with that code.
- `<!-- not run -->`: the block is ignored. This is for commands that need a cluster, and for their output.
- `<!-- numbers vary -->`: a number in the `text` block stands for any number, and a unit of time for any such unit.
"""

import re
from pathlib import Path

import pytest

from support.docs import in_a_shell

GUIDES = sorted((Path(__file__).parents[1] / "docs/guides").glob("*.md"))
BLOCK = re.compile(
    r"(?:[Ss]ave\s(?:(?!\n\n).)*?\sas\s`(?P<file>[^`\s]+)`:\s+)?"
    r"(?:<!-- (?P<note>[^\n]*) -->\s+)?"
    r"^```(?P<language>\w*)\n(?P<body>.*?)^```$",
    re.DOTALL | re.MULTILINE,
)
NUMBER = re.compile(r"\d+(?:[.,]\d+)*(?: (?:ns|us|ms|s)\b)?")


def missing_text(shown, printed, numbers_vary=False):
    """The first part of `shown` that `printed` lacks, or None."""

    def normalized(text):
        text = " ".join(text.split())
        return NUMBER.sub("0", text) if numbers_vary else text

    rest = normalized(printed)
    for part in re.split(r"\n|\.\.\.", shown):
        if wanted := normalized(part):
            _, found, rest = rest.partition(wanted)
            if not found:
                return part
    return None


def follow(page, folder):
    printed, outputs_checked = "", 0
    for block in BLOCK.finditer(page):
        file, note, language, body = block.groups(default="")
        assert re.fullmatch(r"|not run|numbers vary|exit code \d+", note), f"unknown comment: {note}"
        if note == "not run":
            continue
        if file:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(body)
        elif language == "sh":
            code = int(note.removeprefix("exit code ") or 0)
            printed = in_a_shell(f"exec 2>&1\n{body}", folder, code).stdout.replace(f"{folder}/", "")
        elif language == "text":
            missing = missing_text(body, printed, note == "numbers vary")
            assert missing is None, f"the output lacks {missing!r}:\n{printed}"
            outputs_checked += 1
    assert outputs_checked, "the guide shows no output"


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_works_as_written(guide, tmp_path):
    follow(guide.read_text(), tmp_path)


SAMPLE = """
Save this
as `job/run.sh`:

```sh
echo "$PWD/job on $(hostname)"; echo "took   980 us" >&2; exit 3
```

<!-- exit code 3 -->
```sh
bash job/run.sh
```

<!-- numbers vary -->
```text
job on ...
took 1.2 ms
```

<!-- not run -->
```sh
false
```
"""


def test_the_conventions(tmp_path):
    follow(SAMPLE, tmp_path)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("exit code 3", "exit code 2"),
        ("<!-- numbers vary -->", ""),
        ("<!-- not run -->", ""),
        ("not run", "skipped"),
        ("job on ...\ntook 1.2 ms", "took 1.2 ms\njob on ..."),
        ("```text", "```"),
    ],
)
def test_a_guide_that_is_wrong_fails(right, wrong, tmp_path):
    with pytest.raises(AssertionError):
        follow(SAMPLE.replace(right, wrong), tmp_path)
