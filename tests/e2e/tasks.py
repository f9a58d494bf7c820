"""What the clients ask of the real model. It is small, so tests judge a reply's shape and not its facts."""

from typing import Literal

from pydantic import BaseModel

NAME = "SmolLM2-135M-Instruct"
EXTRACT = "Extract the person as JSON: Maria is 31 years old and lives in Oslo."
QUESTION = "What is the weather in Oslo?"
REPORT = "It is snowing in Oslo."


class Person(BaseModel):
    name: str
    age: int
    city: str


class Weather(BaseModel):
    """Get the weather in a city."""

    city: str


class Forecast(BaseModel):
    sky: Literal["snowing", "raining", "sunny"]


def user(text):
    return [{"role": "user", "content": text}]


def weather_tool():
    """A function for an agent to call, and the cities that it was called with."""
    cities = []

    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return REPORT

    return get_weather, cities
