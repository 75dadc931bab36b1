import pytest

from buildkit.base import secrets


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("redis://user:p@ss@cache:6379", "redis://***@cache:6379"),
        ("http://cache/x|bearer-token=abc|layout=flat", "http://cache/x|bearer-token=***|layout=flat"),
        ("https://example.com/a@b", "https://example.com/a@b"),
    ],
)
def test_credentials_in_urls_are_masked(text, shown):
    assert secrets.redact(text) == shown


def test_only_values_of_secret_variables_are_masked():
    secrets.learn({"VLLM_API_KEY": "sk-hunter2", "MAX_TOKENS": "1234567"})
    assert secrets.redact("sk-hunter2 1234567") == "*** 1234567"


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("PER_TOKEN", "true", "true"),
        ("RAY_AUTH_MODE", "disabled", "disabled"),
        ("KEY_TILE", "128", "128"),
        ("HF_TOKEN", "hf_a1b2c3d4", "***"),
        ("DB_PASSWORD", "swordfish", "***"),
    ],
)
def test_a_name_alone_does_not_make_a_secret(name, value, shown):
    assert secrets.shown(name, value) == shown
