"""The ways in which a constraint can fail, before generation and during it."""


class GrammarError(Exception):
    def __init__(self, message: str, pointer: str | None = None, keyword: str | None = None) -> None:
        super().__init__(message)
        self.pointer = pointer
        """The JSON pointer of the place in the schema, where there is one."""
        self.keyword = keyword


class ConstraintRefused(GrammarError):
    """The constraint is broken, unsatisfiable, past a limit, or can't be enforced."""


class ConstraintUnmet(GrammarError):
    """Generation ran out of retries, or of time to match, without meeting the constraint."""


class TokenRejected(GrammarError):
    """A grammar rejected a token that its own mask had allowed. This is a bug in Formwork."""


class InvalidDocument(GrammarError):
    """A finished document failed its final validation. This is a bug in Formwork."""
