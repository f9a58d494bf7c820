"""The JSON Schema string formats that are enforced, each with the regex for its token mask."""

from typing import NamedTuple


class Format(NamedTuple):
    pattern: str | None
    exact: bool
    """Whether every string that matches the format's pattern is valid.

    If not, it is validated as it closes.
    """


_HEX = "[0-9A-Fa-f]"
# Clients refuse the year 0000 and leap seconds, though the standard allows them.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:[Zz]|[+-]{_CLOCK})"

_N = "[0-9]{1,9}"
_HOURS = f"T(?:{_N}H(?:{_N}M(?:{_N}S)?)?|{_N}M(?:{_N}S)?|{_N}S)"
_DAYS = f"(?:{_N}Y(?:{_N}M(?:{_N}D)?)?|{_N}M(?:{_N}D)?|{_N}D)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_H16 = f"{_HEX}{{1,4}}"


def _ipv6() -> str:
    options = [f"(?:{_H16}:){{7}}{_H16}", f"(?:{_H16}:){{6}}{_IPV4}"]
    for before in range(8):
        tails = [f"{_H16}(?::{_H16}){{0,{6 - before}}}"] * (before < 7)
        tails += [f"(?:{_H16}:){{0,{5 - before}}}{_IPV4}"] * (before < 6)
        options.append(f"{':'.join([_H16] * before)}::" + (f"(?:{'|'.join(tails)})?" if tails else ""))
    return f"(?:{'|'.join(options)})"


_LABEL = "[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_WORD = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_EMAIL = rf"{_WORD}(?:\.{_WORD})*@{_HOSTNAME}"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"


def _uri(letters: str, relative: bool) -> str:
    def run(extra: str, count: str = "*") -> str:
        return f"(?:[{letters}0-9._~!$&'()*+,;={extra}-]|%{_HEX}{{2}}){count}"

    host = rf"(?:\[{_ipv6()}\]|{run('')})"
    rooted = f"//(?:{run(':')}@)?{host}(?::[0-9]{{0,5}})?(?:/{run(':@/')})?|/(?:{run(':@', '')}{run(':@/')})?"
    start = f"[A-Za-z][A-Za-z0-9+.-]*:(?:{rooted}|{run(':@', '')}{run(':@/')})?"
    if relative:
        start = f"(?:{start}|{rooted}|{run('@', '+')}(?:/{run(':@/')})?)?"
    return rf"{start}(?:\?{run(':@/?')})?(?:#{run(':@/?')})?"


_ASCII = "A-Za-z"
_INTERNATIONAL = (
    r"A-Za-z\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef" + "\U00010000-\U0001fffd\U00020000-\U0002fffd"
)

FORMATS = {
    "date": Format(_DATE, True),
    "time": Format(_TIME, True),
    "date-time": Format(f"{_DATE}[Tt]{_TIME}", True),
    "duration": Format(f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|{_N}W)", True),
    "uuid": Format(f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}", True),
    "ipv4": Format(_IPV4, True),
    "ipv6": Format(_ipv6(), True),
    "json-pointer": Format(_POINTER, True),
    "relative-json-pointer": Format(f"(?:0|[1-9][0-9]{{0,8}})(?:#|{_POINTER})", True),
    "uri": Format(_uri(_ASCII, relative=False), True),
    "uri-reference": Format(_uri(_ASCII, relative=True), True),
    "iri": Format(_uri(_INTERNATIONAL, relative=False), True),
    "iri-reference": Format(_uri(_INTERNATIONAL, relative=True), True),
    "hostname": Format(_HOSTNAME, False),
    "email": Format(_EMAIL, False),
    "idn-hostname": Format(_HOSTNAME.replace(_ASCII, _INTERNATIONAL), False),
    "idn-email": Format(_EMAIL.replace(_ASCII, _INTERNATIONAL), False),
    "uri-template": Format(r"\S*", False),
    "regex": Format(None, False),
}
