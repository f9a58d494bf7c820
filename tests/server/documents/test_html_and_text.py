import html

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formwork.server.documents.content import DocumentError
from tests.server.documents.files import TABLE, read


def test_a_page_that_a_word_processor_saved():
    assert f"Order PO-7731 from Linden Joinery\n\n{TABLE}" in read("order.html").text


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("Price: $24<sup>99</sup>", "Price: $24^99"),
        ("<sup>1</sup>24 m<sup>2</sup>", "1 24 m2"),
        ("<s>30.00</s> 24.00", "~~30.00~~ 24.00"),
        ("<ol start=4><li><p>Cut</p><li><li>Glue</ol>", "4. Cut\n\n5.\n6. Glue"),
        ("<style>p {}</style><script>a()</script><p hidden>No</p><p style='display: none'>No</p>Yes", "Yes"),
        ("Firm <input value=Linden> <input type=checkbox checked>", "Firm Linden [x]"),
        ("<select><option>EUR<option selected>GBP</select>", "GBP"),
        ("<pre>a  b\n c</pre>", "a  b\n c"),
        (
            "<table><tr><td rowspan=2>North<td>Bolt<td>4<tr><td>Nut<td>7<tr><td colspan=2>Sum<td>11</table>",
            "North | Bolt | 4\nNorth | Nut | 7\nSum |  | 11",
        ),
        ("<table><tr><td>Menu<td><table><tr><td>a<td>1<tr><td>b<td>2</table></table>", "Menu\na | 1\nb | 2"),
    ],
)
def test_html_reads_as_a_browser_shows_it(markup, text):
    assert read("a.html", markup).text == text


def test_html_has_no_limit_of_depth():
    text = read("a.html", "".join(f"<font size=2>line {number}<br>" for number in range(3000))).text
    assert text.splitlines() == [f"line {number}" for number in range(3000)]


def test_one_wide_cell_does_not_pad_the_others():
    markup = f"<table><tr><td>{'wide ' * 2000}<td>1{'<tr><td>a<td>2' * 2000}</table>"
    assert len(read("a.html", markup).text) < len(markup)


TAGS = ["<p>", "</p>", "<div>", "</div>", "<table>", "</table>", "<tr>", "<td>", "</td>", "<td rowspan=2>"]
TAGS += ["<th colspan=3>", "<caption>", "<ul>", "<ol>", "</ol>", "<li>", "<b>", "<sup>", "<pre>", "<br>"]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(TAGS), max_size=25))
def test_no_word_is_lost_in_any_soup_of_tags(tags):
    words = [f"w{number}&" for number in range(len(tags))]
    markup = "".join(f"{tag} {html.escape(word)} " for tag, word in zip(tags, words, strict=True))
    text = read("a.html", markup).text
    assert [word for word in words if word not in text] == []


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.html"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_as_windows_saves_it(name, encoding):
    assert read(name, "Café: £5 – €6\r\n".encode(encoding)).text.removesuffix("\n") == "Café: £5 – €6"


def test_padding_at_the_end_of_a_line_is_no_sign_of_a_binary_file():
    assert read("a.txt", "Bolt\0\0\r\nNut\0").text == "Bolt\nNut"


def test_a_page_s_own_charset_is_believed():
    assert read("a.html", "<meta charset=windows-1251>Счёт".encode("cp1251")).text == "Счёт"


def test_an_empty_file_has_no_text_and_a_binary_one_is_refused():
    assert read("a.txt", b"").text == read("a.txt", "".encode("utf-8-sig")).text == ""
    with pytest.raises(DocumentError, match="Save it as UTF-8"):
        read("a.txt", bytes(range(256)))
