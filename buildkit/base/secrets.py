"""Keeps credentials out of everything that is printed or stored."""

import re
from collections.abc import Mapping

MASK = "***"
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s\"']+(?=@)")
_TOKEN_ATTRIBUTE = re.compile(r"(?i)\b((?:bearer-token|token|password|header)=)[^|&\s\"']+")
_SECRET_NAME = re.compile(r"(?i)(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASS|KEY|APIKEY|CREDENTIALS?|AUTH)(_|$)")
_SECRET_FLAG = re.compile(r"""--(?:[\w-]+[-_])?(key|token)[= ]+["']?([^\s"']+)""")
# Shorter values, such as "1" or "true", would mask half of a log.
_SHORTEST_SECRET = 8

_known: set[str] = set()


def learn(variables: Mapping[str, str]) -> None:
    """From now on, mask the values of those variables whose names say that they are secret."""
    _known.update(
        value
        for name, value in variables.items()
        if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name)
    )


def learn_from_command(command: str) -> None:
    """The values of flags such as `--api-key`."""
    for name, value in _SECRET_FLAG.findall(command):
        learn({name: value})


def shown(name: str, value: str) -> str:
    """A setting's value, as it may be stored and printed."""
    return MASK if _SECRET_NAME.search(name) and not value.isdecimal() else redact(value)


def mask_known(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def redact(text: str) -> str:
    """Also masks whatever looks like a credential in a URL."""
    text = mask_known(text)
    if "://" in text:
        text = _TOKEN_ATTRIBUTE.sub(rf"\1{MASK}", _URL_CREDENTIALS.sub(MASK, text))
    return text
