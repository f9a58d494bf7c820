"""The manual's examples run, and its links lead somewhere.

Every ```python block is run, and every ```bash block that has a line starting with `curl`, or with
`formwork extract` or `read` on the examples. On the line above a block, `<!-- not run: REASON -->` skips it,
and `<!-- continues -->` joins it to the block before.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tests.model import MODEL

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOCS_URL = "http://127.0.0.1:8000"
RUN_COMMANDS = re.compile(r"^(curl\b|formwork (extract|read) examples/)", re.MULTILINE)

# Curl exits with 0 on an HTTP error, and so would a pipe that hid it, so each status is recorded.
RECORD_STATUSES = """
set -eo pipefail
curl() { command curl --noproxy '*' --write-out '%{stderr}\\nstatus=%{http_code}\\n' "$@" 2>>curl.log; }
"""


@dataclass
class Example:
    place: str
    language: str
    code: str


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def examples_of(page):
    lines, examples = page.read_text().splitlines(), []
    for token in tokens_of(page):
        is_command = token.info == "bash" and RUN_COMMANDS.search(token.content)
        if token.type == "fence" and (token.info == "python" or is_command):
            above = next((line.strip() for line in reversed(lines[: token.map[0]]) if line.strip()), "")
            if above == "<!-- continues -->":
                examples[-1].code += token.content
            elif not re.fullmatch(r"<!-- not run: \S.* -->", above):
                examples.append(Example(f"{page.name}:{token.map[0] + 1}", token.info, token.content))
    return examples


@pytest.mark.parametrize(
    "example", [example for page in PAGES for example in examples_of(page)], ids=lambda example: example.place
)
def test_example_runs(example, live_server, tmp_path):
    code = example.code.replace(DOCS_URL, live_server.url)
    is_python = example.language == "python"
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        # A client that is given no address must not go to OpenAI's.
        "OPENAI_BASE_URL": f"{live_server.url}/v1",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        # An example that names no model gets the test model, from the server where it can.
        "FORMWORK_URL": live_server.url,
        "FORMWORK_MODEL": MODEL,
        "FORMWORK_KV_CACHE_TOKENS": "8192",
    }
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    command = [sys.executable, "-c", code] if is_python else ["bash", "-c", RECORD_STATUSES + code]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)

    assert done.returncode == 0, done.stdout + done.stderr
    if not is_python and re.search(r"^curl\b", code, re.MULTILINE):
        statuses = set(re.findall(r"status=(\d+)", (tmp_path / "curl.log").read_text()))
        assert statuses == {"200"}, done.stdout
        assert 'data: {"error"' not in done.stdout


def links_of(page):
    for token in tokens_of(page):
        for part in [token, *(token.children or [])]:
            if part.type in ("html_block", "html_inline"):
                yield from re.findall(r'(?:href|src)="([^"]+)"', part.content)
            elif target := part.attrs.get("href") or part.attrs.get("src"):
                yield target


def anchors_of(page):
    """Yields a page's anchors, as GitHub makes them from headings."""
    tokens = tokens_of(page)
    for opening, heading in pairwise(tokens):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children)
            yield re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")


def leads_somewhere(page, link):
    target = page.parent / unquote(link.path) if link.path else page
    if link.fragment and target.suffix == ".md":
        return target.exists() and unquote(link.fragment) in anchors_of(target)
    return target.exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    relative = [link for link in map(urlsplit, links_of(page)) if not link.scheme]
    assert [link.geturl() for link in relative if not leads_somewhere(page, link)] == []
