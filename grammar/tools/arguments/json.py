"""The notation in which a tool call's arguments are one JSON object, which needs no translation."""

from formwork.grammar.constraints import Tool
from formwork.grammar.guides.layout import Place
from formwork.grammar.schema.plan import Plan
from formwork.grammar.tools.arguments.syntax import Markup, Step


class JsonSyntax:
    def write(self, arguments: str) -> str:
        return arguments

    def lark(self, tool: Tool, plan: Plan, prefix: str, markup: Markup) -> tuple[str, list[str]]:
        return plan.lark(), []

    def begin(self, tool: Tool) -> Place:
        # The markup has shown the model a layout, and the arguments follow it.
        return Place(after_colon=b" ", after_comma=b" ")

    def read(self, state: Place, text: bytes) -> Step[Place] | None:
        return read_container(state, text, b"}")

    def exit(self, state: Place) -> bytes:
        return b'"' if state.in_string else b"}"


def read_container(place: Place, text: bytes, closer: bytes) -> Step[Place] | None:
    """Reads more of a JSON object or array in a call's arguments, but not past its end."""
    if not text:
        return None
    end = text.find(closer) + 1 or len(text)
    place = place.after(text[:end])
    closed = place.container is None and place.last == closer
    return Step(None if closed else place, text[:end], end)


JSON = JsonSyntax()
