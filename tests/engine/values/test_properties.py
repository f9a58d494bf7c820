"""What holds for every reply, on seeded examples."""

import calendar
import datetime
import json
import random
import re
from fractions import Fraction

import jsonschema_rs
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.engine.requests import ask
from tests.engine.requests import record as strict_record
from tests.engine.scripted import babbles, generate, scripted_engine
from tests.engine.values.writing import DATE, NUMBER, TEXT, array, write
from tests.grammar.walks import meaning, record, wandering, writing

LABELS = ["paid", "paid late", "not paid", "B+", "B-", "C", "C++", "Köln"]
ORDER = record(
    label={"enum": LABELS},
    day=DATE | {"type": ["string", "null"]},
    cities=array({"type": ["string", "null"], "x-quote": True}),
    note=TEXT,
    rows=array(array(NUMBER)),
)
SOURCE = 'Leeds, till 1: "Köln" B- C++ 1,250.50 or 12,5 kg, 3 March 2026 at 2 pm, \\alpha, 007'
PIECES = st.sampled_from([*SOURCE.split(), " ", '"', "\\", "\n", "\t", "N/A", "unknown", "북", "👍", "null"])
AMOUNTS = st.sampled_from([0, 1, 12, 250, 250.5, 5, -7, 1.25])
ROWS = st.builds(lambda row, count: [row] * count, st.lists(AMOUNTS, max_size=4), st.integers(0, 9))
ORDERS = st.fixed_dictionaries(
    {
        "label": st.sampled_from(LABELS),
        "day": st.none() | st.dates().map(str),
        "cities": st.lists(st.sampled_from(["Leeds", "Köln", "till 1", None]), max_size=6),
        "note": st.lists(PIECES, max_size=6).map("".join),
        "rows": ROWS,
    }
)
LAYOUTS = st.sampled_from([{}, {"separators": (",", ":")}, {"indent": 2}])


@settings(max_examples=40)
@given(order=ORDERS, layout=LAYOUTS)
def test_a_valid_document_comes_out_unchanged(compiler, vocabulary, order, layout):
    text = json.dumps({key: order[key] for key in ORDER["properties"]}, ensure_ascii=False, **layout)
    reply = write(compiler, vocabulary, ORDER, writing(vocabulary, text), source=SOURCE, coalesce=False)
    assert (reply.text, reply.interventions) == (text, ())


@settings(max_examples=10)
@given(seed=st.integers(0, 2**32), close=st.booleans())
def test_whatever_the_model_writes_the_reply_is_valid(compiler, vocabulary, seed, close):
    model, schema = wandering(vocabulary, random.Random(seed)), ORDER | {"additionalProperties": False}
    reply = write(
        compiler, vocabulary, schema, model, 120, source=SOURCE, close_on_length=close, coalesce=seed % 2
    )
    assert reply.stopped or not close
    if reply.stopped:
        jsonschema_rs.validate(schema, json.loads(reply.text), validate_formats=True)
    else:
        assert (
            compiler.compile_now(strict_record(**ORDER["properties"])).check(reply.text).offset
            >= len(reply.text) - 3
        )


# These two parsers share nothing with the product's: they use the standard library, and their own tables.
MONEY = ["", "$", "€", "USD ", " EUR"]
SCALES = {"": 1, " million": 10**6, " Mio.": 10**6, " Mrd.": 10**9, "万": 10**4}
LEFT_OVER = ["", " cents", "%", " kg", " or so", " to 9"]
DATE_FORMATS = [
    *("%d %B %Y", "%B %d, %Y", "%d-%b-%Y", "%A, %d %B %Y", "%Y/%m/%d"),
    *(
        f"{order.replace(' ', gap)}{gap}{year}"
        for order in ("%d %m", "%m %d")
        for gap in "/."
        for year in ("%Y", "%y")
    ),
    *(f"%y{gap}%m{gap}%d" for gap in "/."),
]


def amounts_in(text):
    """Each value that the text has under some convention. None if any of it is left over."""
    sign = 1
    if negative := re.fullmatch(r"\((.*)\)|[-\u2212\u2013](.*)|(.*)-", text):
        sign, text = -1, "".join(filter(None, negative.groups()))
    for money in filter(None, MONEY):
        text = text.removeprefix(money).removesuffix(money)
    scale = max((word for word in SCALES if text.endswith(word)), key=len)
    values = set()
    for group, point in (",.", ".,", " ,", "'."):
        digits = text.removesuffix(scale)
        if re.fullmatch(rf"(\d+|\d{{1,3}}([{group}]\d{{3}})+)([{point}]\d+)?", digits):
            values.add(sign * SCALES[scale] * Fraction(digits.replace(group, "").replace(point, ".")))
    return values


def days_in(text):
    days = set()
    for form in DATE_FORMATS:
        try:
            day = datetime.datetime.strptime(text, form).date()
        except ValueError:
            continue
        years = [century + day.year % 100 for century in (1900, 2000)] if "%y" in form else [day.year]
        days |= {
            f"{year}-{day:%m-%d}" for year in years if day.day <= calendar.monthrange(year, day.month)[1]
        }
    return days


@st.composite
def amounts(draw):
    group, point = draw(st.sampled_from([",.", ".,", " ,", "'."]))
    number = f"{draw(st.integers(0, 10**9)) / 1000:,.{draw(st.integers(0, 3))}f}".translate(
        {44: group, 46: point}
    )
    number += draw(st.sampled_from(list(SCALES)))
    money = draw(st.sampled_from(MONEY))
    number = number + money if money.startswith(" ") else money + number
    sign = draw(st.sampled_from(["{}", "-{}", "\u2212{}", "\u2013{}", "({})", "{}-", "<{}"]))
    return sign.format(number) + draw(st.just("") | st.sampled_from(LEFT_OVER))


@st.composite
def days(draw):
    day = draw(st.dates(datetime.date(1900, 1, 1), datetime.date(2099, 12, 31)))
    around = draw(st.just("{}") | st.sampled_from(["1-{}", "before {}", "{} or later", "{} - {}"]))
    return around.replace("{}", day.strftime(draw(st.sampled_from(DATE_FORMATS))))


def rewrite(compiler, vocabulary, schema, text):
    """What the reply has for a text, and whether the server says that it is the same value."""
    model = meaning(vocabulary, json.dumps({"a": text}, ensure_ascii=False))
    reply = write(compiler, vocabulary, strict_record(a=schema), model, source=text)
    (done,) = reply.interventions
    assert done.original == text
    return json.loads(reply.text, parse_float=Fraction)["a"], done.kind == "rewritten"


@settings(max_examples=120)
@given(text=amounts())
@example(text="$1,250.50")
def test_a_rewritten_number_is_the_model_s_by_another_parser(compiler, vocabulary, text):
    value, is_rewritten = rewrite(compiler, vocabulary, NUMBER, text)
    # `(2)` may be a label, and a short word without a currency may be a unit. Those are left to the model.
    assert is_rewritten or not amounts_in(text) or re.fullmatch(r"\(\d+\)|[^$€U]* M(io|rd)\.[-)]?", text)
    assert not is_rewritten or value in amounts_in(text)


@settings(max_examples=80)
@given(text=days())
@example(text="3 March 2026")
@example(text="2063/01/17")
def test_a_rewritten_date_is_the_model_s_by_another_parser(compiler, vocabulary, text):
    value, is_rewritten = rewrite(compiler, vocabulary, DATE, text)
    assert is_rewritten == bool(days_in(text))
    assert not is_rewritten or value in days_in(text)


async def test_replies_under_one_schema_do_not_depend_on_earlier_requests():
    words = [
        '{"',
        '": ',
        '"',
        '", "',
        "\n",
        "[",
        "]",
        "}",
        ", ",
        "1",
        ",250",
        "$",
        "Paid",
        "paid",
        "null",
        "true",
    ]
    schema = {
        "label": {"enum": LABELS},
        "total": NUMBER,
        "city": {"type": ["string", "null"], "x-quote": True},
        "tags": array({"type": ["integer", "boolean"]}, uniqueItems=True),
    }
    sources, chance = [SOURCE, "paid 1,250 in Oslo", "Paid 11"], random.Random(0)
    requests = [
        ask(
            f"Request {number}",
            constraint=strict_record(**schema),
            source=chance.choice(sources),
            temperature=chance.choice([0, 1]),
            seed=number,
            max_tokens=60,
            close_on_length=chance.random() < 0.3,
            written=chance.choice(["", "", '{"label": \n']),
        )
        for number in range(10)
    ]

    async def replies(ordered):
        """Returns the replies of a fresh engine, which has compiled and seen nothing."""
        async with scripted_engine(babbles(words)) as engine:
            results = {tuple(each.prompt): await generate(engine, each) for each in ordered}
        return {prompt: (each.text, each.finish.interventions) for prompt, each in results.items()}

    first = await replies(requests)
    assert any(interventions for _, interventions in first.values())
    assert await replies(reversed(requests)) == first
