import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_no_pattern_repeats_a_group_possessively():
    """Before 3.11.5, as in Debian 12 and the image, `re` matches those wrongly. An atomic group is right."""
    sources = [path for package in ("server", "engine", "grammar") for path in (ROOT / package).rglob("*.py")]
    assert sources and not [path for path in sources if re.search(r"[^(]\)[*+]\+", path.read_text())]
