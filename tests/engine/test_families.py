"""A family is described in one place, and the manual's table agrees with that."""

import re
from pathlib import Path

import pytest

from formwork.engine.families import FAMILIES

ROOT = Path(__file__).parents[2]
MOST_FILES = 3
SPELLINGS = {
    "Llama": r"(?<![ox])llama(?![._]cpp|_?4)",
    "Mistral": r"mi[sx]tral|ministral",
    "GLM-4.5": r"glm",
    "DeepSeek V3": r"deepseek",
    "Nemotron H": r"nemotron",
    "Phi-3": r"phi.?[34]",
    "Qwen3": r"qwen.?3(?![._]?5)",
    "SmolVLM": r"smolvlm|idefics",
}
"""The patterns that find a family's name in the source, where the name alone is not enough."""


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_few_of_the_engines_files_name_a_family(family):
    words = re.findall(r"[a-z]+|\d", family.name.lower())
    pattern = re.compile(SPELLINGS.get(family.name, "[-_. ]?".join(words)), re.IGNORECASE)
    sources = [path for path in (ROOT / "engine").rglob("*") if path.suffix in (".py", ".c", ".h")]
    naming = [str(path.relative_to(ROOT)) for path in sources if pattern.search(path.read_text())]
    assert 1 <= len(naming) <= MOST_FILES, naming


def tables(page):
    """Yields a page's tables, each as its heading and its rows of cells."""
    for text in re.findall(r"(?:^\|.*\n)+", page.read_text(), re.MULTILINE):
        heading, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
        yield heading, rows


def test_the_manual_has_one_table_of_families_and_it_says_what_the_code_does():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    found = [(page.name, table) for page in pages for table in tables(page) if table[0][0] == "Family"]
    assert [name for name, _ in found] == ["models.md"]
    heading, rows = found[0][1]
    columns = [heading.index(name) for name in ("`model_type`", "Fused", "GGUF", "Images", "Several cards")]
    stated = {}
    for row in rows:
        types, fused, gguf, images, parallel = (row[column] for column in columns)
        names = (set(re.findall(r"`(.+?)`", cell)) for cell in (types, gguf))
        stated[row[0]] = *names, bool(fused), bool(images), bool(parallel)
    assert stated == {
        family.name: (
            {*family.model_types, *family.images},
            {*family.gguf},
            bool(family.describe),
            bool(family.images),
            family.tensor_parallel is not None,
        )
        for family in FAMILIES
    }
