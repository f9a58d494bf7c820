"""`formwork.tune`. It checks its input before it imports anything heavy."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from formwork.server.extraction.documents import find_documents
from formwork.server.extraction.labelled import read_labelled, refuse_rows
from formwork.server.extraction.labelled_texts import with_texts
from formwork.server.extraction.records import ExtractionError
from formwork.server.extraction.schema import RecordSchema, SchemaSource
from formwork.server.library.inputs import AnyPath, ExampleRows, examples_of, input_columns
from formwork.server.tuned.short_form import ShortForm
from formwork.server.tuning.report import Report
from formwork.server.tuning.rows import row_fault, split_rows, whole_rows

_EXTRA = ("peft", "sklearn", "matplotlib")


def tune(
    examples: ExampleRows,
    schema: SchemaSource,
    output: AnyPath,
    *,
    inputs: AnyPath | Sequence[AnyPath] = (),
    instructions: str | None = None,
    model: AnyPath | None = None,
    minutes: float = 15,
    precision: float = 0.9,
    seed: int = 0,
    device: str = "auto",
    column: str | Sequence[str] = "text",
    id_column: str | None = None,
    locale: str | None = None,
    password: str | None = None,
    say: Callable[[str], None] = lambda line: None,
    on_step: Callable[[int, int], None] = lambda step, steps: None,
) -> Report:
    """Trains an adapter on labelled rows, and writes it to the folder `output`. Raises `ExtractionError`.

    `examples` is a file, or `{"text", "expected"}` rows. `inputs` holds the documents that its ids name.
    `say` is told of each stage, and `on_step` of each training step.
    """
    started = time.perf_counter()
    if not all(map(find_spec, _EXTRA)):
        raise ExtractionError("tuning needs more packages: in Formwork's folder, run pip install '.[tune]'")
    if not 0 < minutes < float("inf"):
        raise ExtractionError(f"minutes must be more than 0, but is {minutes}")
    if not 0 < precision < 1:
        raise ExtractionError(f"precision must be between 0 and 1, such as 0.9, but is {precision}")
    record_schema, columns = RecordSchema(schema), input_columns(column, id_column, ())
    form = ShortForm(record_schema.definition)
    fault_of = partial(row_fault, schema=record_schema, form=form)
    if isinstance(examples, str | os.PathLike):
        names = [os.fspath(each) for each in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
        documents = find_documents(names, columns, skip=[path := Path(examples)])
        labelled = read_labelled(path, record_schema, columns, locale, fault_of)
        labelled = with_texts(labelled, documents, path.parent, password)
    else:
        labelled = list(examples_of(examples, record_schema, columns, locale, password))
        refuse_rows([f"{each.place} {fault}" for each in labelled if (fault := fault_of(each))])
    split = split_rows(whole_rows(labelled, form), seed)

    from formwork.server.tuning.run import Job, Run

    # A base in a folder is stored by its whole path, so that the adapter loads from anywhere.
    base = None if model is None else str(Path(model).resolve()) if Path(model).exists() else os.fspath(model)
    job = Job(
        record_schema, form, split, Path(output), instructions, locale, base, device, minutes, precision, seed
    )
    return Run(job, started, say, on_step).run()
