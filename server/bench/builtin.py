"""The built-in workload: hotel bookings to extract, made up from a fixed seed."""

import random

from formwork.server.bench.workload import Case

_INSTRUCTIONS = "You work at a hotel's front desk. Record the guest's booking as a JSON object."
_FIRST_NAMES = ["Amara", "Bruno", "Chiara", "Dev", "Elif", "Felix", "Grace", "Hugo", "Imani", "Kenji"]
_LAST_NAMES = ["Adeyemi", "Berg", "Castillo", "Dubois", "Ito", "Kowalski", "Murphy", "Novak", "Patel"]
_CITIES = ["Accra", "Bergen", "Cusco", "Dublin", "Kyoto", "Lisbon", "Montreal", "Perth", "Tallinn"]
_ROOMS = ["single", "double", "suite"]
_PHRASINGS = [
    "This is {guest_name}. Book me a {room_type} in {city} for {nights} nights. {meal} My member number "
    "is {member_number}.",
    "Member number {member_number}, name {guest_name}. I need {nights} nights in {city}, room type "
    "{room_type}. {meal}",
    "Good morning, my name is {guest_name} and my member number is {member_number}. {meal} I would like "
    "a {room_type} at your {city} hotel, {nights} nights.",
]
_PROPERTIES = {
    "guest_name": {"type": "string"},
    "member_number": {"type": "integer"},
    "city": {"type": "string"},
    "room_type": {"type": "string", "enum": _ROOMS},
    "nights": {"type": "integer"},
    "breakfast": {"type": "boolean"},
}
_SCHEMA = {
    "type": "object",
    "properties": _PROPERTIES,
    "required": list(_PROPERTIES),
    "additionalProperties": False,
}


def builtin_workload(size: int = 32) -> list[Case]:
    """Returns the benchmark's built-in requests. A longer workload starts with every shorter one."""
    chance = random.Random(0)
    return [_booking(chance) for _ in range(size)]


def _booking(chance: random.Random) -> Case:
    booking = {
        "guest_name": f"{chance.choice(_FIRST_NAMES)} {chance.choice(_LAST_NAMES)}",
        "member_number": chance.randrange(1000, 100_000),
        "city": chance.choice(_CITIES),
        "room_type": chance.choice(_ROOMS),
        "nights": chance.randrange(2, 15),
        "breakfast": chance.random() < 0.5,
    }
    meal = "Please include breakfast." if booking["breakfast"] else "No breakfast."
    messages = [
        {"role": "system", "content": _INSTRUCTIONS},
        {"role": "user", "content": chance.choice(_PHRASINGS).format(meal=meal, **booking)},
    ]
    return Case(messages=messages, schema=_SCHEMA, expected=booking)
