"""Converts the Python values that `LLM.extract` takes to documents and examples."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from formwork.server.documents.reader import SUFFIXES
from formwork.server.extraction.documents import Document, InputColumns, find_documents, row_document
from formwork.server.extraction.labelled import Labelled, read_labelled
from formwork.server.extraction.labelled_texts import with_texts
from formwork.server.extraction.schema import RecordSchema
from formwork.server.extraction.tables import TABLE_READERS, Row, column_key

AnyPath = str | os.PathLike[str]
Inputs = AnyPath | Iterable[AnyPath | Mapping[str, Any]]
ExampleRows = AnyPath | Iterable[Mapping[str, Any]]


def input_columns(
    column: str | Sequence[str], id_column: str | None, keep: str | Sequence[str]
) -> InputColumns:
    text, kept = ([names] if isinstance(names, str) else list(names) for names in (column, keep))
    return InputColumns(text, id_column, kept)


def documents_of(inputs: Inputs, columns: InputColumns) -> Iterator[Document]:
    """Yields the documents of `inputs`.

    A lone string is a path or a glob, but in an iterable it is a text.
    """
    if isinstance(inputs, str | os.PathLike):
        yield from find_documents([os.fspath(inputs)], columns)
        return
    for index, item in enumerate([inputs] if isinstance(inputs, Mapping) else inputs):
        if isinstance(item, os.PathLike):
            yield from find_documents([os.fspath(item)], columns, whole_input=False)
        elif isinstance(item, Mapping):
            cells = {column_key(str(key)): cell for key, cell in item.items()}
            yield row_document(Row(f"index {index}", cells), index, columns)
        elif not isinstance(item, str):
            yield Document(
                index, error=f"An input must be a str, a Path or a mapping, not {type(item).__name__}."
            )
        elif _names_a_file(item):
            # A text from a stranger must never make us read a file.
            yield Document(
                index, error=f'It names a file. Give Path({item!r}) to read that, or {{"text": ...}}.'
            )
        else:
            yield Document(index, item)


def examples_of(
    rows: ExampleRows, schema: RecordSchema, columns: InputColumns, locale: str | None, password: str | None
) -> Iterator[Labelled]:
    if isinstance(rows, str | os.PathLike):
        yield from with_texts(
            read_labelled(Path(rows), schema, columns, locale), (), Path(rows).parent, password
        )
        return
    for index, row in enumerate(rows):
        if not (isinstance(row, Mapping) and isinstance(row.get("text"), str) and "expected" in row):
            raise TypeError(f'examples[{index}] must be a mapping with a string "text" and "expected".')
        yield Labelled(
            f"examples[{index}]", None, row["text"], to_jsonable_python(row["expected"], by_alias=True)
        )


def _names_a_file(text: str) -> bool:
    # Path.is_file raises for a name that is too long.
    return text.lower().endswith((*SUFFIXES, *TABLE_READERS)) and os.path.isfile(text)  # noqa: PTH113
