"""Numbers with separators, a currency sign or leading zeros, as JSON numbers."""

import re

NUMBER = r"[0-9]+(?:[,.'’][0-9]+|[ \xa0\u202f][0-9]{3}(?![0-9]))*"  # noqa: RUF001 (the Swiss separator)
_PLAIN = re.compile(r"(?:0|[1-9][0-9]*)(?:\.[0-9]+)?")
_GROUPED = re.compile(r"[0-9]+|[1-9][0-9]{0,2}(?:\D[0-9]{2,3})*\D[0-9]{3}")
_DECIMAL_COMMA = re.compile(r"(?<![0-9,])[0-9]+,[0-9]{1,2}(?![0-9]|,[0-9])")
_MAGNITUDE = re.compile(r"[0-9]\s*(?:[kmb]n?\b|e[-+]?[0-9]|thousand|[a-z]+illion|lakh|crore)", re.IGNORECASE)
MAX_CHARACTERS = 32


def read_number(text: str, source: str) -> list[str]:
    """Every reading of the one number in the text. `1,234` has two where the source has decimal commas."""
    found = list(re.finditer(NUMBER, text))
    if len(found) != 1 or _MAGNITUDE.search(text) or text[: found[0].start()].endswith((".", "(")):
        return []
    number = found[0][0]
    is_negative = re.search(r"(?<!\w)[-\u2212]", text[: found[0].start()])
    separators = re.findall(r"\D", number)
    if len(separators) == 1 and re.fullmatch(r"[1-9][0-9]{0,2}[,.][0-9]{3}", number):
        points = ",." if _DECIMAL_COMMA.search(source) else "."
    else:
        points = separators[-1] if separators and separators.count(separators[-1]) == 1 else "x"
    readings = set()
    for point in points:
        whole, _, fraction = number.partition(point if point in ",." else "x")
        if _GROUPED.fullmatch(whole):
            digits = re.sub(r"\D", "", whole).lstrip("0") or "0"
            readings.add("-" * bool(is_negative) + digits + (f".{fraction}" if fraction.strip("0") else ""))
    return sorted(readings)


def formatted_numbers(source: str) -> dict[bytes, set[bytes]]:
    """The source's numbers that are not JSON, as the rests that follow each of their prefixes."""
    rests: dict[bytes, set[bytes]] = {}
    for number in set(re.findall(NUMBER, source)):
        if len(number) <= MAX_CHARACTERS and not _PLAIN.fullmatch(number) and read_number(number, ""):
            text = " ".join(number.split()).encode()
            for length in range(1, len(text)):
                rests.setdefault(text[:length], set()).add(text[length:])
    return rests
