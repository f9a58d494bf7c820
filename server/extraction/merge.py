"""Merging the records of a document's parts into one valid record.

Objects are merged key by key, lists are joined without the repeats from the parts' overlap, and of
single values the most confident one wins. A null only says that its part lacks the value, so it loses.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import takewhile
from operator import getitem
from statistics import fmean
from typing import Any

import jsonschema_rs

from formwork.grammar.pointers import pointer_of
from formwork.server.extraction.parts import Part
from formwork.server.extraction.records import FieldEvidence, Keys, Passage


@dataclass(frozen=True)
class Reading:
    """What the model made of one part. Its spans refer to the whole document."""

    part: Part
    value: Any
    evidence: list[FieldEvidence]


@dataclass(frozen=True)
class _Leaf:
    value: Any
    evidence: FieldEvidence | None


Tree = Any
"""A JSON value with a `_Leaf` in place of each scalar, so that evidence moves along with its value."""


@dataclass(frozen=True)
class _Candidate:
    part: Part
    tree: Tree

    @cached_property
    def text(self) -> str:
        return _canonical(self.tree)

    @cached_property
    def passages(self) -> list[Passage]:
        """The longest first: it is the least likely to have been found in the wrong place."""
        found = [leaf.evidence.span for _, leaf in _leaves(self.tree) if leaf.evidence and leaf.evidence.span]
        return sorted(found, key=lambda passage: -len(passage.text))


def merge(readings: list[Reading], validator: jsonschema_rs.Validator) -> tuple[Any, list[FieldEvidence]]:
    if len(readings) == 1:
        return readings[0].value, readings[0].evidence
    candidates = [
        _Candidate(each.part, _tree(each.value, {item.pointer: item for item in each.evidence}, ()))
        for each in readings
    ]
    # Where mixing parts breaks the schema, the value there comes whole from one part. At the root
    # that is one part's record, which is valid.
    unmixed: set[Keys] = set()
    while True:
        tree = _merge(candidates, (), unmixed)
        while _shorten_a_list(tree, validator.iter_errors(_plain(tree))):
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
    return _plain(tree), evidence


def _merge(candidates: list[_Candidate], keys: Keys, unmixed: set[Keys]) -> Tree:
    stated = [each for each in candidates if each.text not in ("null", '""')] or candidates
    best = max(stated, key=lambda each: _confidence(each.tree)).tree
    alike = [each for each in stated if type(each.tree) is type(best)]
    if keys in unmixed or isinstance(best, _Leaf):
        return best
    if isinstance(best, list):
        return _join(alike)
    return {
        key: _merge(
            [_Candidate(each.part, each.tree[key]) for each in alike if key in each.tree],
            (*keys, key),
            unmixed,
        )
        for key in dict.fromkeys(key for each in alike for key in each.tree)
    }


def _join(lists: list[_Candidate]) -> list[Tree]:
    joined: list[_Candidate] = []
    for each in lists:
        new = [_Candidate(each.part, item) for item in each.tree]
        # An earlier item accounts for one later item at most, so a document's own repeats stay.
        unmatched = [
            index for index, item in enumerate(joined) if not item.passages or item.part.overlap(each.part)
        ]
        for same in (_repeats, _was_cut):
            for item in list(new):
                index = next((index for index in unmatched if same(joined[index], item)), None)
                if index is not None:
                    unmatched.remove(index)
                    new.remove(item)
                    fuller = max(joined[index], item, key=_fullness)
                    joined[index] = _Candidate(each.part, fuller.tree)
        joined += new
    return [item.tree for item in joined]


def _repeats(earlier: _Candidate, later: _Candidate) -> bool:
    """Equal items are one, unless their passage is outside the text that their parts share."""
    if earlier.text != later.text:
        return False
    return not later.passages or later.passages[0].text in earlier.part.overlap(later.part)


def _was_cut(earlier: _Candidate, later: _Candidate) -> bool:
    """An item at a part's edge is read differently by the two parts, but from the same place."""
    return any(
        first.start < second.end and second.start < first.end
        for first in earlier.passages[:1]
        for second in later.passages
    )


def _fullness(item: _Candidate) -> tuple[int, float]:
    return sum(len(passage.text) for passage in item.passages), _confidence(item.tree)


def _shorten_a_list(tree: Tree, errors: Iterable[jsonschema_rs.ValidationError]) -> bool:
    """Mends the first joined list that breaks `uniqueItems` or `maxItems`. Says whether there was one."""
    for error in errors:
        keyword = error.kind.name
        if keyword == "anyOf":
            branches = error.kind.as_dict()["context"]
            if any(_shorten_a_list(tree, branch) for branch in branches):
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
                return True
    return False


def _tree(value: Any, evidence: dict[str, FieldEvidence], keys: Keys) -> Tree:
    if isinstance(value, dict):
        return {key: _tree(member, evidence, (*keys, key)) for key, member in value.items()}
    if isinstance(value, list):
        return [_tree(item, evidence, (*keys, index)) for index, item in enumerate(value)]
    return _Leaf(value, evidence.get(pointer_of(keys)))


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
    """The mean over the values that are stated."""
    stated = [
        leaf.evidence.confidence for _, leaf in _leaves(tree) if leaf.evidence and leaf.value is not None
    ]
    return fmean(stated) if stated else 0.0
