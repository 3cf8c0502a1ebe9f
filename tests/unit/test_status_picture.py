"""The README's picture is what `gpuwarden status` prints today."""

import re
from xml.etree import ElementTree

from dev.status_picture import PICTURE, status_picture


def words_of(svg):
    """Another release of rich may draw the same words with other markup."""
    texts = ElementTree.fromstring(svg).iterfind(".//{*}text")
    return " ".join(each.text for each in texts).split()


def test_it_is_current():
    words = words_of(PICTURE.read_text())
    assert words == words_of(status_picture()), "run `make generate`"
    assert "44 of 48 GPU nodes serving" in " ".join(words)


def test_it_loads_nothing():
    svg = status_picture()
    assert re.findall(r"\w+://[^\s\"]+", svg) == ["http://www.w3.org/2000/svg"]  # A name, not an address.
    assert set(re.findall("font-family: (.*);", svg)) == {"monospace", "sans-serif"}
