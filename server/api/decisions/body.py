"""The request to /v1/systemone, as typesafe-sdk sends it, and the shape of each kind of answer."""

import json
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Discriminator, Field, field_validator

from formwork.server import limits
from formwork.server.body import ClosedWire, Items, Json

Material = str | Json | list[Any]
"""Text, or JSON that the model is shown as text."""


class Option(NamedTuple):
    label: str
    """The text that the model would write to choose this option."""
    meaning: Material | None


def as_text(material: Material) -> str:
    return material if isinstance(material, str) else json.dumps(material, ensure_ascii=False)


class ChoiceQuestion(ClosedWire):
    type: Literal["choice"]
    instructions: Material = "Which option fits best?"
    criteria: dict[Annotated[str, Field(min_length=1)], Material | None] = Field(
        min_length=1, max_length=limits.OPTIONS, fail_fast=True
    )

    def options(self) -> list[Option]:
        """Returns the options sorted, so that their order in the request can't change the answer."""
        return [Option(name, self.criteria[name]) for name in sorted(self.criteria)]

    def answer(self, probabilities: dict[str, float]) -> Json:
        best = max(probabilities, key=probabilities.__getitem__)
        declared = {name: probabilities[name] for name in self.criteria}
        return {"type": "choice", "choice": best, "confidence": declared[best], "probabilities": declared}


class YesNoCriteria(ClosedWire):
    true: Material | None = None
    false: Material | None = None


class YesNoQuestion(ClosedWire):
    type: Literal["noul"]
    instructions: Material = "Which option fits best?"
    criteria: YesNoCriteria = Field(default_factory=YesNoCriteria)

    def options(self) -> list[Option]:
        return [Option("yes", self.criteria.true), Option("no", self.criteria.false)]

    def answer(self, probabilities: dict[str, float]) -> Json:
        return {"type": "noul", "noul": probabilities["yes"]}


class ScoreQuestion(ClosedWire):
    type: Literal["score"]
    instructions: Material = "Which level fits best?"
    criteria: Items[Material] = Field(min_length=1, max_length=limits.OPTIONS)

    def options(self) -> list[Option]:
        """Returns the scale's levels as options. They are named by words, which small models follow best."""
        texts = [as_text(level) for level in self.criteria]
        if all(texts) and len(set(texts)) == len(texts):
            return [Option(text, None) for text in texts]
        return [Option(str(level), text) for level, text in enumerate(texts)]

    def answer(self, probabilities: dict[str, float]) -> Json:
        shares = list(probabilities.values())
        return {
            "type": "score",
            "score": sum(level * share for level, share in enumerate(shares)),
            "confidence": max(shares),
            "legend": {str(level): meaning for level, meaning in enumerate(self.criteria)},
            "probabilities": {str(level): share for level, share in enumerate(shares)},
        }


Question = ChoiceQuestion | YesNoQuestion | ScoreQuestion


class DecisionBody(ClosedWire):
    model: str = ""
    state: Material
    """The text or JSON that all the questions of a /v1/systemone request are about."""
    questions: dict[str, Annotated[Question, Discriminator("type")]] = Field(
        min_length=1, max_length=limits.QUESTIONS, fail_fast=True
    )
    cache_salt: str = Field("", max_length=1024)
    user: str = ""
    """The end user's id. Different users share no cached prefix."""

    @field_validator("questions")
    @classmethod
    def _check_option_count(cls, questions: dict[str, Question]) -> dict[str, Question]:
        if (count := sum(len(question.options()) for question in questions.values())) > limits.OPTIONS:
            raise ValueError(f"they have {count} options in all, and the limit is {limits.OPTIONS}")
        return questions


def model_list(cards: list[Json]) -> Json:
    """Writes the list of models in the shape that typesafe-sdk reads."""
    return {
        "models": [
            {
                "name": card["id"],
                "description": f"An adapter of {card['parent']}." if "parent" in card else "The base model.",
                "release_date": datetime.fromtimestamp(card["created"], UTC).date().isoformat(),
            }
            for card in cards
        ]
    }
