import pytest
from hypothesis import given
from hypothesis import strategies as st

from formwork.server.extraction.counts import Counts, count_values
from formwork.server.extraction.documents import Document
from formwork.server.extraction.labelled import Labelled
from formwork.server.extraction.records import ExtractionError, Record
from formwork.server.extraction.scoring import Miss, Scorer


def scored(*rows):
    """Scores rows that are each a record's value, its confidences by pointer, and its label."""
    scorer = Scorer(Labelled("line", number, None, row[2]) for number, row in enumerate(rows))
    for number, (value, confidences, _) in enumerate(rows):
        evidence = [{"pointer": pointer, "confidence": each} for pointer, each in confidences.items()]
        scorer.add(Document(str(number)), Record(id=number, value=value, evidence=evidence))
    return scorer


def test_values_are_right_wrong_invented_or_missed():
    scorer = scored(
        ({"a": 1.0, "b": ["x", "x", "y"], "unlabelled": 1}, {}, {"a": 1, "b": ["y", "x"]}),
        ({"a": 2, "b": []}, {"/a": 0.7}, {"a": 3, "b": ["z"]}),
        ({"a": 4, "b": ["two  words"]}, {}, {"a": None, "b": ["two words"]}),
        (None, {}, {"a": 5}),
    )
    assert scorer.fields == {"a": Counts(1, 1, 1, 1), "b": Counts(3, 0, 1, 1)}
    assert (scorer.total.precision, scorer.total.recall, scorer.total.f1) == (4 / 7, 4 / 7, 4 / 7)
    assert max(scorer.misses, key=lambda miss: miss.confidence) == Miss(1, "a", "2", "3", 0.7)


SCALARS = st.sampled_from([None, "", "x", "x ", 1, 1.0, True])
RECORDS = st.fixed_dictionaries(dict.fromkeys("ab", SCALARS | st.lists(SCALARS, max_size=3)))


@given(RECORDS, RECORDS)
def test_bench_and_extract_count_a_record_alike(value, label):
    assert count_values(value, label) == scored((value, {}, label)).total


def test_a_document_is_right_or_passes_only_with_all_its_values():
    sure, unsure = {"/a": 0.9, "/b": 0.9}, {"/a": 0.9, "/b": 0.2}
    both = {"a": 1, "b": 2}
    scorer = scored((both, sure, both), (both, unsure, both), ({"a": 1, "b": None}, sure, both))
    assert (scorer.right_documents, scorer.documents_passing(0.5)) == (2, 2)


def test_a_label_is_found_by_id_file_name_or_text():
    labels = [Labelled("1", "a.txt", None, 1), Labelled("2", None, "Tea", 1), Labelled("3", "gone", None, 1)]
    scorer = Scorer(labels)
    for document in (Document("in/a.txt"), Document(5, "Tea"), Document("other")):
        scorer.add(document, Record(id=document.id, value=1))
    assert (scorer.documents, scorer.total.right, scorer.labels.unused) == (2, 2, labels[2:])
    with pytest.raises(ExtractionError, match="label one document differently"):
        Scorer([Labelled("1", 1, None, "x"), Labelled("2", "1", None, "y")])
