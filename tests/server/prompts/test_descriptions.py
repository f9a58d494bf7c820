import json

from pydantic import BaseModel, Field

from formwork.server.prompts.descriptions import list_descriptions, missing_descriptions


class Person(BaseModel):
    """Someone on the team."""

    age: int | None = Field(description="In years")
    reports: list["Person"]


class Team(BaseModel):
    name: str = Field(description="As on the door")
    members: list[Person]
    description: str


def lines(schema, purpose="", prompt=""):
    return list_descriptions(missing_descriptions(json.dumps(schema), purpose, prompt)).splitlines()[1:]


def test_descriptions_are_listed_by_path_through_references_and_recursion():
    assert lines(Team.model_json_schema(), "A team's roster") == [
        "A team's roster",
        "- name: As on the door",
        "- members: Someone on the team.",
        "- members.age: In years",
    ]


def test_what_the_prompt_already_says_is_left_out():
    schema = Team.model_json_schema()
    assert lines(schema, prompt="As on the door. Someone on the team.") == ["- members.age: In years"]
    assert missing_descriptions(json.dumps(schema), "", json.dumps(schema)) == []


def test_a_described_constant_is_shown_with_its_value():
    schema = {"properties": {"size": {"oneOf": [{"const": "S", "description": "Small"}]}}}
    assert lines(schema) == ['- size = "S": Small']


def test_a_long_chain_of_references_gives_a_short_label():
    chain = {f"d{i}": {"properties": {"next": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(15_000)}
    schema = {"$ref": "#/$defs/d0", "$defs": chain | {"d15000": {"description": "The end"}}}
    assert lines(schema) == ["- next.next.next.next: The end"]


def test_a_reference_may_lead_through_an_array():
    # zod-to-json-schema refers to a part that is used twice by the place of its first use.
    pair = {"prefixItems": [{"type": "string", "description": "A city"}]}
    schema = {
        "definitions": {"pair": pair},
        "properties": {"to": {"$ref": "#/definitions/pair/prefixItems/0"}},
    }
    assert missing_descriptions(json.dumps(schema), "", "") == [("to", "A city")]
