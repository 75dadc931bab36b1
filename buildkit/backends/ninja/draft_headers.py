"""Has the shim make the headers that drafts of a build tree's sources would need, and compile nothing."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping

from buildkit.backends.ninja import runner
from buildkit.backends.ninja.graph import Edge
from buildkit.backends.ninja.tree import Tree
from buildkit.base import priority, process
from buildkit.compile import settings

_POLL_S = 0.02


def make(tree: Tree, edges: Mapping[str, Edge], jobs: int, must_stop: Callable[[], object]) -> Iterator[str]:
    """`edges` are by source. Yields each source that is done, beginning with the one that was compiled last."""

    def compiled_at(source: str) -> float:
        with contextlib.suppress(OSError):
            return os.path.getmtime(tree.folder / edges[source].outputs[0])
        return time.time()  # It is the one that failed.

    commands = runner.commands(tree, list(edges.values()))
    waiting = sorted(edges, key=compiled_at)
    running: dict[str, subprocess.Popen[str]] = {}
    quiet = subprocess.DEVNULL
    env = tree.env | {settings.ONLY_HEADERS: "1"}
    with contextlib.ExitStack() as stack:
        while (waiting or running) and not must_stop():
            while waiting and len(running) < jobs:
                source = waiting.pop()
                line = f"exec nice -n {priority.LOWEST} {commands[edges[source].outputs[0]]}"
                started = process.started(
                    ["sh", "-c", line], cwd=tree.folder, env=env, stdout=quiet, stderr=quiet
                )
                running[source] = stack.enter_context(started)
            time.sleep(_POLL_S)
            for source in [source for source, child in running.items() if child.poll() is not None]:
                del running[source]
                yield source
