import shutil

from typer.testing import CliRunner

from formwork.server.cli.main import app
from tests.server.documents.files import SAMPLES, read


def run(*arguments):
    return CliRunner().invoke(app, ["read", *map(str, arguments)])


def test_one_file_gives_exactly_its_text():
    result = run(SAMPLES / "order-locked.pdf", "--password", "linden")
    assert (result.exit_code, result.stdout) == (0, read("order.pdf").text + "\n")


def test_a_folder_names_each_document_and_what_it_could_not_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAMPLES / "order-locked.pdf", "a.pdf")
    shutil.copy(SAMPLES / "stock.xls", "b.xls")
    (tmp_path / "c.csv").write_text("id;text\nfirst;Hello\n")
    result = run(".")
    assert result.stdout == f"==> b.xls <==\n{read('stock.xls').text}\n\n==> first <==\nHello\n\n"
    assert (result.exit_code, result.stderr) == (1, "a.pdf: It needs a password.\n")


def test_an_input_that_does_not_exist_or_is_empty_is_an_error(tmp_path):
    for name, cause in [(tmp_path / "none.pdf", "no file or folder"), (tmp_path, "no documents")]:
        result = run(name)
        assert result.exit_code == 2 and cause in result.stderr
