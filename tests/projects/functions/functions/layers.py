import dataclasses
import enum
import json
from pathlib import Path


class Side(enum.Enum):
    LEFT, RIGHT = 0, 1


@dataclasses.dataclass(frozen=True)
class Options:
    side: Side
    weights: dict


def mix(x, options, log):
    rows = json.loads(Path(__file__).with_name("table.json").read_text())["rows"]
    log.append(options.side.name)
    return {"top": x[:rows] * options.weights["top"], "side": options.side}


def never_called():
    return 1


BY_NAME = {"mix": mix}
