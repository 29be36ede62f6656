import pytest

from examples.published import SECTIONS


@pytest.mark.parametrize("section", SECTIONS)
def test_published_examples_match_reference_values(section):
    figures = list(section())
    assert len(figures) >= 14
    assert [figure for figure in figures if not figure.agrees] == []
