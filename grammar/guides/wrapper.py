"""The base of guides that add something to another guide."""

from formwork.grammar.protocols import Bitmask, ForcedRun, Guide, Intervention, Transcript, Value


class GuideWrapper:
    """Passes every call on. A subclass overrides those that it changes."""

    def __init__(self, inner: Guide) -> None:
        self.inner = inner

    @property
    def settled(self) -> int:
        return self.inner.settled

    @property
    def cut_short(self) -> bool:
        return self.inner.cut_short

    @property
    def transcript(self) -> Transcript | None:
        return self.inner.transcript

    @property
    def interventions(self) -> tuple[Intervention, ...]:
        return self.inner.interventions

    def value(self) -> Value | None:
        return self.inner.value()

    def draft(self) -> bytes:
        return self.inner.draft()

    def fill_mask(self, mask: Bitmask) -> None:
        self.inner.fill_mask(mask)

    def known_mask(self) -> Bitmask | None:
        return self.inner.known_mask()

    def accept(self, token: int) -> bool:
        return self.inner.accept(token)

    def recover(self, refused: int | None) -> int:
        return self.inner.recover(refused)

    def truncate(self, position: int) -> None:
        self.inner.truncate(position)

    def forced_run(self) -> ForcedRun:
        return self.inner.forced_run()

    def release(self) -> None:
        self.inner.release()
