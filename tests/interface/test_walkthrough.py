"""Every command in docs/walkthrough.md is run, and prints the lines that the page shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.workspace import ROOT

PAGE = ROOT / "docs/walkthrough.md"
NEXT = "-- the next command --"
# What differs between machines: times, sizes, hashes, register counts and dates.
VARYING = r"[\d.]+ (?:s|ms|min|[kMG]B)\b|\b[0-9a-f]{12}\b|\d+ → \d+|\d{4}-\d\d-\d\d \d\d:\d\d|…"


def pattern(line):
    return ".*".join(map(re.escape, re.split(VARYING, " ".join(line.split()))))


@pytest.mark.long
@pytest.mark.slow
def test_the_walkthrough_does_what_it_says(tmp_path, alone):
    blocks = "".join(re.findall(r"```console\n(.*?)```", PAGE.read_text(), re.DOTALL))
    steps = [step.splitlines() for step in re.split(r"^\$ ", blocks, flags=re.MULTILINE)[1:]]
    script = "".join(f"{command}\necho '{NEXT}'\n" for command, *_ in steps)
    done = subprocess.run(
        ["bash", "-c", script.replace("/var/tmp/try", str(tmp_path / "try"))],
        cwd=ROOT,
        env=os.environ | {"BUILDKIT": str(Path(sys.executable).with_name("buildkit"))},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert len(steps) > 10
    for (command, *shown), output in zip(steps, done.stdout.split(NEXT)[:-1], strict=True):
        lines = (" ".join(line.split()) for line in output.splitlines())
        # In this order. The page may leave lines out, but no error.
        assert all(any(re.fullmatch(pattern(each), line) for line in lines) for each in shown), (
            command,
            output,
        )
        assert ("\nerror " in output) == any(each.startswith("error ") for each in shown), (command, output)
