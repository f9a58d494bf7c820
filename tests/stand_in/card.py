"""The cards' memory and streams.

Work runs as soon as it is queued. Each stream counts its work, and knows how much of every other
stream's it has waited for, so work that would race on a card is found whichever would have won.
"""

import sys
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import _disable_current_modes


class Fault(AssertionError):
    """A mistake that a card would not report: it would compute something else, or stall."""


faults = []
"""Every `Fault` so far, since the engine catches errors and a finalizer can't raise one."""


def fault(message):
    faults.append(message)
    print(f"Stand-in fault: {message}", file=sys.stderr)
    return Fault(message)


class _Thread(threading.local):
    """What CUDA keeps for each thread."""

    def __init__(self):
        self.card = CARDS[0]
        self.streams = {}
        self.capture = None
        self.rehearsing = False
        """Whether nobody reads this pass's result, so kernels and products are checked but not computed."""


@contextmanager
def setting(owner, name, value):
    previous = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous)


@contextmanager
def plain_torch():
    """Within it, every tensor is the CPU tensor that it really is."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


class Card:
    def __init__(self, index):
        self.device = torch.device("cuda", index)
        self.capability = (9, 0)
        self.capacity = 2 << 30
        self.allocated = self.peak = 0
        self.streams = weakref.WeakSet()
        self.default_stream = Stream(self)

    @property
    def stream(self):
        """Returns this thread's current stream on the card."""
        return thread.streams.get(self, self.default_stream)

    def synchronize(self):
        for stream in list(self.streams):
            stream.synchronize()


def card_of(device=None):
    """The card that a device, its name or its index stands for. Without an index, this thread's."""
    index = device if isinstance(device, int | None) else torch.device(device).index
    if index is not None and index >= len(CARDS):
        raise RuntimeError("CUDA error: invalid device ordinal")
    return thread.card if index is None else CARDS[index]


class Stream:
    def __init__(self, device=None):
        self.card = device if isinstance(device, Card) else card_of(device)
        self.card.streams.add(self)
        self.clock = Counter()
        """For each stream, how much of its work comes before whatever is queued here next."""
        self._entered = []

    def __enter__(self):
        self._entered.append((thread.card, self.card.stream))
        thread.card, thread.streams[self.card] = self.card, self
        return self

    def __exit__(self, *_):
        thread.card, thread.streams[self.card] = self._entered.pop()

    def queue(self, allocations):
        """Note work that uses these allocations. Returns its moment."""
        self.clock[self] += 1
        moment = (self, self.clock[self])
        for allocation in allocations:
            if not self.follows(allocation.written):
                raise fault("A stream uses a tensor without waiting for the stream that writes it.")
            if self is not allocation.stream and not thread.capture:
                allocation.borrowed[self] = moment
        return moment

    def follows(self, moment):
        stream, count = moment
        return max(self.clock[stream], host.clock[stream]) >= count

    def wait_stream(self, other):
        self.clock |= other.clock

    def synchronize(self):
        host.wait(self.clock)


class Event:
    def __init__(self, enable_timing=False):
        self._clock = Counter()

    def record(self, stream=None):
        self._clock = (stream or thread.card.stream).clock.copy()

    def synchronize(self):
        host.wait(self._clock, is_event=True)


class _Host:
    """What the host has waited for, and the copies that it has not."""

    def __init__(self):
        self.clock = Counter()
        self.sync_debug_mode = 0
        self._copies = []
        self._lock = threading.RLock()

    def when_done(self, moment, finish):
        with self._lock:
            self._copies.append((moment, finish))

    def wait(self, clock, is_event=False):
        if thread.capture:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.sync_debug_mode and not is_event:
            raise RuntimeError("called a synchronizing CUDA operation")
        with self._lock:
            self.clock |= clock
            copies, self._copies = self._copies, []
            done = []
            for (stream, count), finish in copies:
                if self.clock[stream] >= count:
                    done.append(finish)
                else:
                    self._copies.append(((stream, count), finish))
            for finish in done:
                with plain_torch():
                    finish()


@dataclass(eq=False)
class Allocation:
    """A storage's mark: it is on a card. The two are freed together."""

    card: Card
    nbytes: int
    stream: Stream
    """The stream whose later work the allocator gives this memory to, without waiting for others."""
    written: tuple
    """The moment of the last work that wrote it."""
    pool: object = None
    """The memory pool of the graph in whose capture this was allocated."""
    borrowed: dict = field(default_factory=dict)
    """The moment of each other stream's last use."""
    recorded: set = field(default_factory=set)
    """The streams that `record_stream` was told of."""

    def __del__(self):
        self.card.allocated -= self.nbytes
        if self.pool or sys.is_finalizing():
            return
        uses = (moment for stream, moment in self.borrowed.items() if stream not in self.recorded)
        if not all(map(self.stream.follows, uses)):
            fault("A tensor was freed while another stream may still use it, without record_stream.")


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def allocation_of(tensor):
    """Returns a tensor's allocation on a card, or None for a tensor of the host."""
    with torch._C.DisableTorchFunction():
        return (
            getattr(tensor.untyped_storage(), "allocation", None) if torch._C._has_storage(tensor) else None
        )


def allocate(tensor, card, nbytes=None):
    """Put a new tensor on the card."""
    storage, stream = storage_of(tensor), card.stream
    nbytes = storage.nbytes() if nbytes is None else nbytes
    if card.allocated + nbytes > card.capacity:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes.")
    card.allocated += nbytes
    card.peak = max(card.peak, card.allocated)
    pool = thread.capture and thread.capture.pool
    storage.allocation = Allocation(card, nbytes, stream, (stream, stream.clock[stream]), pool)
    return tensor


def as_bytes(storage):
    """Views a tensor as bytes. It is for use within `plain_torch`."""
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def poison(storage):
    """Fill memory that nothing has written: as any float it is NaN, and as an index it is negative."""
    as_bytes(storage).fill_(0xFF)


CARDS = [Card(0), Card(1)]
host = _Host()
thread = _Thread()
