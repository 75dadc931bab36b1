"""A service shaped like vLLM's on Ray: a driver, and a worker on the node of that name which loads the extension."""

import os
import sys

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


@ray.remote(num_cpus=0)
class RayWorkerWrapper:
    def load(self, module):
        __import__(module)
        return os.getpid()


address, name = sys.argv[1:]
ray.init(address=address, log_to_driver=False)
(node,) = (each for each in ray.nodes() if each["Alive"] and each["NodeName"] == name)
print("ready", flush=True)
worker = None
for line in sys.stdin:
    if worker:
        ray.kill(worker)
    placed = RayWorkerWrapper.options(
        scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
    )
    worker = placed.remote()
    print(ray.get(worker.load.remote(line.strip())), flush=True)
