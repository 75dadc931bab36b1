import subprocess
import sys

import pytest

CODE = """import os, sys; from buildkit.base import priority
os.nice(int(sys.argv[1])); priority.extend_to_session(); print(open("/proc/self/autogroup").read())"""


@pytest.mark.parametrize(("nice", "shell", "expected"), [(19, "exec", "19"), (19, "", "0"), (0, "exec", "0")])
def test_only_the_leader_of_a_session_lowers_it(nice, shell, expected):
    command = ["sh", "-c", f'{shell} "$@"; :', "sh", sys.executable, "-c", CODE, str(nice)]
    assert subprocess.check_output(command, start_new_session=True, text=True).split()[-1] == expected
