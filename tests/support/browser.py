"""Opens a page in a real browser."""

import os
import re
import shutil

import pytest

from support.commands import run


def in_a_browser(page, folder):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --virtual-time-budget=20000 --enable-logging=stderr --dump-dom"
    result = run(
        [
            browser,
            *flags.split(),
            *["--no-sandbox"] * (os.geteuid() == 0),
            f"--user-data-dir={folder}",
            page.as_uri(),
        ]
    )
    assert result.returncode == 0, result.stderr
    assert not re.findall(r"CONSOLE.*(?:Error|Uncaught|Content Security).*", result.stderr)
    return re.sub(r"(?s)<script>.*?</script>|data-[\w-]+=\"[^\"]*\"", "", result.stdout)
