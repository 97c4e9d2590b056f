import pytest

from pytest_kbench.system.files import parse_toml


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "a = {{ {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", ' "a = \\"" ', "'#'"])
def test_a_toml_key_that_would_take_minutes_is_refused(form, part):
    assert parse_toml(form.format(".".join([part] * 10)))
    with pytest.raises(ValueError, match="line 2 has more than 64 dotted parts"):
        parse_toml("\n" + form.format(".".join([part] * 100_000)))
