"""The requests that a benchmark sends, and the answers that it expects."""

from pathlib import Path
from typing import Any

import jsonschema_rs
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from formwork.server.jsontext import NotJson, numbered_lines, parse_line


class BenchError(Exception):
    """The workload can't be read, or the server can't be measured."""


class Case(BaseModel):
    """One line of a workload file."""

    # A misspelt "schema" would otherwise count every reply as valid.
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str | int | None = None
    messages: list[dict[str, Any]] = Field(min_length=1)
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    expected: Any = None

    def validator(self) -> jsonschema_rs.Validator | None:
        if self.json_schema is None:
            return None
        # Servers differ on whether formats are asserted, so no server is marked down for them.
        return jsonschema_rs.validator_for(self.json_schema, validate_formats=False, offline=True)


def load_workload(path: Path) -> list[Case]:
    cases = []
    for number, line in numbered_lines(path):
        place = f"{path}, line {number}"
        try:
            case = Case.model_validate(parse_line(line))
            case.validator()
        except NotJson as error:
            raise BenchError(f"{place} is {error}") from None
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
            raise BenchError(f"{place}: {'; '.join(faults)}") from None
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise BenchError(f"{place}: schema: {str(error).splitlines()[0]}") from None
        if case.expected is not None and case.json_schema is None:
            raise BenchError(f"{place}: expected: needs a schema beside it")
        cases.append(case)
    if not cases:
        raise BenchError(f"{path} holds no requests")
    return cases
