"""What `doctor` found."""

from typing import Literal

from msgspec import Struct


class Check(Struct, frozen=True):
    name: str
    # An error will stop a rebuild or the service; a warning costs time or certainty.
    status: Literal["ok", "warning", "error"]
    message: str
    fix: str = ""
