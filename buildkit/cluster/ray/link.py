"""Joins the cluster, and passes buildkit's questions on to its nodes: a line of JSON each way."""

from __future__ import annotations

import json
import logging
import os
import runpy
import signal
import socket
import sys
import threading
from typing import IO, Any

HERE = os.path.dirname(__file__)
CONNECT_SECONDS = 5


def say(stream: IO[str], **facts: object) -> None:
    # A sitecustomize may have left a line open.
    print("\n" + json.dumps({**facts, "done": True}), file=stream, flush=True)


def connect(address: str) -> Any:
    if address != "auto":
        # Ray would try a closed port for minutes.
        host, _, port = address.removeprefix("ray://").rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        os.environ.pop("RAY_ADDRESS", None)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    # Ray ends the actors of a driver that is gone, and its own goodbye would take seconds.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return ray


class Nodes:
    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._names: dict[str, str] = {}

    def alive(self) -> dict[str, Any]:
        """The living nodes by name. A node keeps the name that it was first given."""
        nodes = [node for node in self._ray.nodes() if node["Alive"]]
        plain = [node["NodeName"] for node in nodes]
        for name, node in zip(plain, nodes):  # noqa: B905
            is_taken = plain.count(name) > 1 or name in self._names.values()
            self._names.setdefault(node["NodeID"], f"{name}/{node['NodeID'][:6]}" if is_taken else name)
        return dict(sorted((self._names[node["NodeID"]], node) for node in nodes))

    def gone(self) -> list[str]:
        """The nodes that have left, and whose place no other has taken."""
        nodes = self._ray.nodes()
        alive = {node["NodeName"] for node in nodes if node["Alive"]}
        dead = (self._names.get(node["NodeID"], node["NodeName"]) for node in nodes if not node["Alive"])
        return sorted(set(dead) - alive)

    def on(self, node: dict[str, Any]) -> Any:
        return self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)


def main() -> None:
    # Ray prints; only this copy of standard output carries the answers.
    stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    start = json.loads(sys.stdin.readline())
    # Not imported: Ray sends the nodes the code itself only if it is from no module.
    pool = runpy.run_path(f"{HERE}/compile_pool.py")["Pool"](start["socket"]) if start["socket"] else None
    try:
        ray = connect(start["address"])
    except Exception as error:
        say(stream, error=" ".join(f"{error}".split())[:500] or repr(error), kind=type(error).__name__)
        return
    nodes = Nodes(ray)
    agents = runpy.run_path(f"{HERE}/agents.py")["Agents"](ray, nodes, start["bundle"])
    if pool:
        threading.Thread(target=pool.open, args=(ray, nodes), daemon=True).start()
    if start["will_ask"]:
        agents.start(nodes.alive())
    say(stream)
    for question in map(json.loads, sys.stdin):
        if "tally" in question:
            say(stream, tally=pool and pool.tally())
        else:
            say(stream, answers=agents.ask(**question), gone=nodes.gone())


if __name__ == "__main__":
    main()
    os._exit(0)
