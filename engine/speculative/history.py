"""What earlier replies have taught the drafter.

Every key holds the request's `private_salt`, so that no user's text shapes another's drafts. Only the keys'
hashes are kept, since a key may be large.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from math import log

from cachetools import LRUCache

from formwork.engine.speculative.cues import Cue, Weights
from formwork.engine.speculative.word_starts import Mark

MAX_CONTEXTS = 32_768
MAX_TENANTS = 256
MAX_FIELDS = 1024
MEMORY = 64
"""The total at which the drafter halves its counts of what followed a context, to track the workload."""


class Followers:
    """The two tokens that have most often followed a context."""

    __slots__ = ("best", "best_count", "level", "second", "second_count", "total")

    def __init__(self, token: int) -> None:
        self.best, self.second = token, -1
        self.best_count, self.second_count, self.total = 1.0, 0.0, 1.0
        self.level = 1
        """How reliably a context's most frequent next token came: about twice the log of its odds."""

    def observe(self, token: int) -> None:
        if token == self.best:
            self.best_count += 1
        else:
            self.second_count = self.second_count + 1 if token == self.second else 1
            self.second = token
            if self.second_count >= self.best_count:
                self.best, self.second = token, self.best
                self.best_count, self.second_count = self.second_count, self.best_count
        self.total += 1
        if self.total >= MEMORY:
            self.best_count, self.second_count = self.best_count / 2, self.second_count / 2
            self.total /= 2
        self.level = round(2 * log((self.best_count + 0.3) / (self.total - self.best_count + 0.7)))


@dataclass(slots=True)
class TenantHistory:
    weights: Weights = field(default_factory=Weights)
    key_gap: bytes = b""
    """The text that a tenant's prompts put between a field's name and its value, such as a colon."""


@dataclass(slots=True)
class FieldHistory:
    """What the drafter has learned about the values of one key under one schema."""

    identity: int
    weights: dict[Cue, float] = field(default_factory=dict)
    """The drafter's learned weights for one JSON field, which are added to the tenant's."""
    surprises: dict[Cue, float] = field(default_factory=dict)
    """For each cue, the sum of the squared errors that it has had a part in."""
    marks: dict[Mark, float] = field(default_factory=dict)
    """How often each feature of a word marked the start of the field's value in the prompt."""
    repeats: bytes | None = None
    """The key of the other JSON field whose value this field last repeated."""
    closer: bytes = b""
    """The text of the token with which the model last ended this JSON field's value."""


class History:
    def __init__(self) -> None:
        self.tenants: LRUCache[int, TenantHistory] = LRUCache(MAX_TENANTS)
        self.fields: LRUCache[int, FieldHistory] = LRUCache(MAX_FIELDS)
        self.followers: OrderedDict[int, Followers] = OrderedDict()
        """The tokens that followed each context, by its hash. An `LRUCache` is too slow for every token."""

    def tenant(self, identity: int) -> TenantHistory:
        if (known := self.tenants.get(identity)) is None:
            known = self.tenants[identity] = TenantHistory()
        return known

    def field(self, identity: int) -> FieldHistory:
        if (known := self.fields.get(identity)) is None:
            known = self.fields[identity] = FieldHistory(identity)
        return known

    def observe(self, contexts: list[int], token: int) -> None:
        followers = self.followers
        for context in contexts:
            if known := followers.get(context):
                known.observe(token)
                followers.move_to_end(context)
            else:
                followers[context] = Followers(token)
                if len(followers) > MAX_CONTEXTS:
                    followers.popitem(last=False)
