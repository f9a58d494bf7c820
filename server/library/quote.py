"""The annotation for a string that is copied from the source."""

from typing import Annotated

from pydantic import Field

Quote = Annotated[str, Field(json_schema_extra={"x-quote": True})]
"""A string that must be a passage of the source text."""
