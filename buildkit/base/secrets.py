"""Keeps credentials out of everything that is printed or stored."""

import re
from collections.abc import Mapping

MASK = "***"
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s\"']+(?=@)")
_TOKEN_ATTRIBUTE = re.compile(r"(?i)\b((?:bearer-token|token|password|header)=)[^|&\s\"']+")
_SECRET_NAME = re.compile(r"(?i)(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASS|KEY|APIKEY|CREDENTIALS?|AUTH)(_|$)")
_PASSWORD_NAME = re.compile(r"(?i)(^|_)(SECRET|PASSWORD|PASSWD)$")
_KEY_NAME = re.compile(r"(?i)(TOKEN|KEY)$")
_WORD = re.compile(r"[A-Za-z]{1,19}")
_NUMBER = re.compile(r"[-+]?[\d.]{1,15}(e[-+]?\d+)?[fFuUlL]*")
_IN_A_COMMAND = re.compile(
    r"""(?:--|-D|\b(?=\w+=))([\w-]+)(?::\w+)?[= ]+["']?(?!-)(?![\w-]+=)([^\s"']+)|\b(Bearer) +([^\s"']+)"""
)
# Shorter values would mask half of a log.
_SHORTEST_SECRET = 8

_known: set[str] = set()


def _is_secret(name: str, value: str) -> bool:
    """Whether a variable holds a credential. Its name alone does not tell: PER_TOKEN=true is a setting."""
    could_be_a_key = _KEY_NAME.search(name) and len(value) >= _SHORTEST_SECRET
    is_setting = _NUMBER.fullmatch(value) or (_WORD.fullmatch(value) and not could_be_a_key)
    return bool(_PASSWORD_NAME.search(name) or (_SECRET_NAME.search(name) and not is_setting))


def learn(variables: Mapping[str, str]) -> None:
    """From now on, mask those of these values that are secret."""
    secret = (value for name, value in variables.items() if _is_secret(name, value))
    _known.update(value for value in secret if len(value) >= _SHORTEST_SECRET)


def learn_from_command(command: str) -> None:
    """Masks the values of flags such as `--api-key`, of `HF_TOKEN=…` and the like, and of a header."""
    for name, value, bearer, token in _IN_A_COMMAND.findall(command):
        learn({"TOKEN": token} if bearer else {name.replace("-", "_"): value})


def shown(name: str, value: str) -> str:
    """A setting's value, as it may be stored and printed."""
    learn_from_command(value)
    return MASK if _is_secret(name, value) else redact(value)


def is_in(text: str) -> bool:
    """Whether a text holds a known secret. One that is a plain word may stand in any source."""
    return any(secret in text for secret in _known if not _WORD.fullmatch(secret))


def redact(text: str) -> str:
    """Masks the known secrets, and whatever looks like a credential in a URL."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    if "://" in text:
        text = _TOKEN_ATTRIBUTE.sub(rf"\1{MASK}", _URL_CREDENTIALS.sub(MASK, text))
    return text
