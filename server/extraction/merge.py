"""Merging the records of two overlapping parts of a document into one valid record.

Objects are merged key by key, and lists are joined, with what both parts read from their overlap kept
once. Of single values the more confident one wins. A null only says that its part lacks the value.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from itertools import takewhile
from operator import getitem
from statistics import fmean
from typing import Any

import jsonschema_rs

from formwork.grammar.pointers import pointer_of
from formwork.server.extraction.records import FieldEvidence, Keys, Passage

Tree = Any
"""A JSON value with a `_Leaf` in place of each scalar, so that merging moves evidence with its value."""


@dataclass(frozen=True)
class Reading:
    """The record that the model extracted from one or more parts. Its spans refer to the whole document."""

    value: Any
    evidence: list[FieldEvidence]
    losses: list[str] = field(default_factory=list)
    """What had to be left out to keep a record valid when those of a document's parts were merged."""


@dataclass(frozen=True)
class _Leaf:
    value: Any
    evidence: FieldEvidence | None


def has_unplaced_items(earlier: Reading, later: Reading) -> bool:
    """Whether the records of two parts of a document have an equal list item with no source passage.

    Such an item may be a real repeat, or may have been read twice from the parts' overlap.
    """
    return not set(_unplaced(_tree_of(earlier))).isdisjoint(_unplaced(_tree_of(later)))


def merge(
    earlier: Reading, later: Reading, validator: jsonschema_rs.Validator, overlap: Reading | None = None
) -> Reading:
    trees = _tree_of(earlier), _tree_of(later)
    # Where mixing parts breaks the schema, the value there comes whole from one part. At the root
    # that is one part's record, which is valid.
    unmixed: set[Keys] = set()
    while True:
        tree = _merge(*trees, overlap and _tree_of(overlap), (), unmixed)
        losses = [f"{_name(keys)} is from one part of the document alone." for keys in unmixed]
        while _shorten_a_list(tree, validator.iter_errors(_plain(tree)), losses):
            pass
        error = next(validator.iter_errors(_plain(tree)), None)
        if error is None or () in unmixed:
            break
        keys: Keys = tuple(takewhile(lambda key: isinstance(key, str), error.instance_path))
        while keys in unmixed:
            keys = keys[:-1]
        unmixed.add(keys)
    evidence = [
        leaf.evidence.model_copy(update={"pointer": pointer_of(keys)})
        for keys, leaf in _leaves(tree)
        if leaf.evidence
    ]
    return Reading(_plain(tree), evidence, list(dict.fromkeys([*earlier.losses, *later.losses, *losses])))


def _merge(earlier: Tree, later: Tree, overlap: Tree, keys: Keys, unmixed: set[Keys]) -> Tree:
    if keys not in unmixed and isinstance(earlier, list) and isinstance(later, list):
        return _join(earlier, later, overlap if isinstance(overlap, list) else [])
    if keys not in unmixed and isinstance(earlier, dict) and isinstance(later, dict):
        shared = overlap if isinstance(overlap, dict) else {}
        return (earlier | later) | {
            key: _merge(earlier[key], later[key], shared.get(key), (*keys, key), unmixed)
            for key in earlier.keys() & later.keys()
        }
    return max(earlier, later, key=lambda tree: (_plain(tree) not in (None, ""), _confidence(tree)))


def _join(earlier: list[Tree], later: list[Tree], overlap: list[Tree]) -> list[Tree]:
    """Joins the lists extracted from two overlapping parts of a document.

    Items merge only if they quote the same passage, so real repeats stay.
    """
    before, after = _own_passages(earlier), _own_passages(later)
    overlap_start = min((passage.start for passages in after for passage in passages), default=0)
    near = [index for index, passages in enumerate(before) if any(p.end > overlap_start for p in passages)]
    unplaced = Counter(
        _canonical(item) for item, passages in zip(earlier, before, strict=True) if not passages
    )
    read_twice = unplaced & Counter(map(_canonical, overlap))
    joined = list(earlier)
    for item, passages in zip(later, after, strict=True):
        twin = next((index for index in near if _same_place(before[index], passages)), None)
        if twin is not None:
            near.remove(twin)
            # A part's edge may have cut one of them short.
            joined[twin] = max(joined[twin], item, key=_fullness)
        elif not passages and read_twice[text := _canonical(item)]:
            read_twice[text] -= 1
        else:
            joined.append(item)
    return joined


def _own_passages(items: list[Tree]) -> list[list[Passage]]:
    """Returns, for each list item, the source passages that no other item quotes, the longest first."""
    found = [_passages(item) for item in items]
    uses = Counter(place for passages in found for place in {(p.start, p.end) for p in passages})
    own = ([p for p in passages if uses[p.start, p.end] == 1] for passages in found)
    return [sorted(passages, key=lambda passage: -len(passage.text)) for passages in own]


def _same_place(earlier: list[Passage], later: list[Passage]) -> bool:
    """Whether two list items quote overlapping text of the document, judged by their longest passages."""
    return any(
        anchor.start < other.end and other.start < anchor.end
        for first, second in ((earlier, later), (later, earlier))
        for anchor in first[:1]
        for other in second
    )


def _unplaced(tree: Tree, keys: Keys = ()) -> Iterator[tuple[Keys, str]]:
    if isinstance(tree, dict):
        for key, member in tree.items():
            yield from _unplaced(member, (*keys, key))
    elif isinstance(tree, list):
        yield from (
            (keys, _canonical(item)) for item, own in zip(tree, _own_passages(tree), strict=True) if not own
        )


def _passages(tree: Tree) -> list[Passage]:
    return [leaf.evidence.span for _, leaf in _leaves(tree) if leaf.evidence and leaf.evidence.span]


def _fullness(item: Tree) -> tuple[int, float]:
    return sum(len(passage.text) for passage in _passages(item)), _confidence(item)


def _shorten_a_list(tree: Tree, errors: Iterable[jsonschema_rs.ValidationError], losses: list[str]) -> bool:
    """Shortens the first list of a merged record that breaks `uniqueItems` or `maxItems`.

    False if none does.
    """
    for error in errors:
        keyword = error.kind.name
        if keyword == "anyOf":
            branches = error.kind.as_dict()["context"]
            if any(_shorten_a_list(tree, branch, losses) for branch in branches):
                return True
        elif keyword in ("uniqueItems", "maxItems"):
            items = reduce(getitem, error.instance_path, tree)
            ranked = sorted(range(len(items)), key=lambda index: -_confidence(items[index]))
            if keyword == "maxItems":
                kept = ranked[: error.kind.as_dict()["limit"]]
            else:
                kept = list({_canonical(items[index]): index for index in reversed(ranked)}.values())
            if len(kept) < len(items):
                items[:] = [items[index] for index in sorted(kept)]
                if keyword == "maxItems":
                    losses.append(f"{_name(error.instance_path)} lacks the items beyond its maxItems.")
                return True
    return False


def _name(keys: Iterable[str | int]) -> str:
    return ".".join(map(str, keys)) or "The record"


def _tree_of(reading: Reading) -> Tree:
    evidence = {item.pointer: item for item in reading.evidence}

    def tree(value: Any, keys: Keys) -> Tree:
        if isinstance(value, dict):
            return {key: tree(member, (*keys, key)) for key, member in value.items()}
        if isinstance(value, list):
            return [tree(item, (*keys, index)) for index, item in enumerate(value)]
        return _Leaf(value, evidence.get(pointer_of(keys)))

    return tree(reading.value, ())


def _plain(tree: Tree) -> Any:
    if isinstance(tree, dict):
        return {key: _plain(member) for key, member in tree.items()}
    return [_plain(item) for item in tree] if isinstance(tree, list) else tree.value


def _canonical(tree: Tree) -> str:
    return json.dumps(_plain(tree), sort_keys=True)


def _leaves(tree: Tree, keys: Keys = ()) -> Iterator[tuple[Keys, _Leaf]]:
    if isinstance(tree, _Leaf):
        yield keys, tree
        return
    for key, member in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from _leaves(member, (*keys, key))


def _confidence(tree: Tree) -> float:
    """Returns the mean confidence of the non-null values in a part of a record."""
    stated = [
        leaf.evidence.confidence for _, leaf in _leaves(tree) if leaf.evidence and leaf.value is not None
    ]
    return fmean(stated) if stated else 0.0
