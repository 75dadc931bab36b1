import re
from pathlib import Path

import pytest

from buildkit.base.errors import UsageError
from buildkit.measure.catalogue import Catalogue


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[ops."aten::relu"]\nrefrence = "x"', "Did you mean 'reference'?"),
        ('[ops."aten::relu"]\ncall = "op(x"', "`call`"),
        ('[ops."aten::relu"]\ncategory = "relu"', "category"),
        ('[ops."my::op"]\ncall = "op()"', "needs `call` and `reference`"),
        ('[ops."my::op"]\nlike = "aten::rel"', "Did you mean 'aten::relu'?"),
        ('[ops.relu]\nlike = "aten::relu"', "namespace::name"),
        ('[patterns]\nkv_read = "("', "Correct the pattern"),
        ("format = 2", "format"),
        ("[ops", "It must be TOML"),
    ],
)
def test_a_mistake_in_a_catalogue_is_named(tmp_path, text, words):
    (path := tmp_path / "more.toml").write_text(text)
    with pytest.raises(UsageError) as caught:
        Catalogue([path])
    assert "more.toml" in caught.value.message
    assert words in f"{caught.value.message} {caught.value.hint}"


def test_a_file_saved_on_windows_changes_only_the_keys_that_it_names(tmp_path):
    (path := tmp_path / "more.toml").write_bytes(b'\xef\xbb\xbf[ops."aten::relu"]\r\ncore = true\r\n')
    entry = Catalogue([path]).entries["aten::relu"]
    assert (entry.core, entry.call) == (True, "op(x)")


def test_operators_are_chosen_by_name_pattern_or_category():
    def names(*words):
        return [entry.name for entry in Catalogue().select(words)]

    assert names("rms_norm") == ["aten::rms_norm", "_C::rms_norm"]
    assert names("aten::silu", "_moe_C::moe_s*") == ["aten::silu.out", "_moe_C::moe_sum"]
    assert names("memory") == names("memory management")


def test_the_example_in_the_manual_loads_with_the_helpers_that_it_uses(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/operators.md").read_text()
    (path := tmp_path / "more.toml").write_text(manual.split("```toml")[1].split("```")[0])
    catalogue = Catalogue([path])
    recipe = catalogue.recipe(catalogue.entries["acme::swish"])
    assert recipe["modules"] == ["acme._C"]
    assert re.findall(r"def (\w+)", recipe["helpers"]) == ["sigmoid", "silu"]
