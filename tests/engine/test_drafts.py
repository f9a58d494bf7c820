import asyncio
import json
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formwork.engine.cache.specs import RecurrentSpec, WindowSpec
from formwork.engine.core.sequence import Sequence
from formwork.engine.speculative.cost_model import CostModel, Prices
from formwork.engine.speculative.fields import field_at_end, read_values
from formwork.engine.speculative.proposer import Proposer
from formwork.engine.thinking import Thinking
from formwork.engine.values.driver import Driver
from formwork.grammar.constraints import Regex
from formwork.grammar.errors import ConstraintUnmet
from tests.engine.requests import PERSON, ask, assert_nothing_held, record
from tests.engine.scripted import ScriptedRunner, babbles, generate, says, scripted_engine

WORDS = ['"', '",', '":', ' "', "{", "}", "[", "]", ",", " ", "1", "2", "3", "red", " fox", "</think>"]
CHECKED = record(
    label={"type": "string", "maxLength": 6, "not": {"pattern": "(?=[1:{])"}},
    numbers={"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
)


def features(random):
    sometimes = {
        "stop": (" fox1", '",'),
        "min_tokens": 12,
        "logprobs": 2,
        "frequency_penalty": 0.4,
        "repetition_penalty": 1.2,
        "thinking": Thinking("</think>", 6),
        "prediction": '{"full_name": "red fox", "age_in_years": 12}',
        "coalesce": False,
    }
    return {name: value for name, value in sometimes.items() if random.random() < 0.3} | {
        "constraint": random.choice([None, PERSON, CHECKED, CHECKED, Regex("(red fox [1-3]+, )+")]),
        "temperature": random.choice([0, 0.7, 2]),
        "seed": random.randrange(100),
        "max_tokens": random.randint(12, 40),
    }


@pytest.fixture
def eager(monkeypatch):
    """Makes the drafter feed every guess to the model, however doubtful."""
    monkeypatch.setattr(Prices, "pays", lambda *_: True)
    monkeypatch.setattr(CostModel, "prices", lambda *_: Prices(1, 1, 0, 0, 0))


async def outcome(engine, request):
    try:
        result = await generate(engine, request)
    except ConstraintUnmet as error:
        return str(error)
    tokens = [(token.id, token.piece, token.logprobs, token.origin == "forced") for token in result.tokens]
    return result.text, result.reasoning, result.reason, result.usage.completion_tokens, tokens


@pytest.mark.parametrize(
    "caches",
    [{}, {"windows": (WindowSpec(6, 24),), "recurrent": RecurrentSpec(9, 5, 9)}],
    ids=["KV", "hybrid"],
)
async def test_drafts_never_change_a_reply(eager, caches):
    script, random = babbles(WORDS), Random(0)
    requests = [ask("red fox 123", **features(random)) for _ in range(48)]
    async with scripted_engine(script, speculate=False) as plain:
        expected = [await outcome(plain, request) for request in requests]
    async with scripted_engine(ScriptedRunner(script, block_count=30, step_tokens=24, **caches)) as drafting:
        # The second time round, history guesses more tokens.
        for _ in range(2):
            assert await asyncio.gather(*(outcome(drafting, request) for request in requests)) == expected
        assert_nothing_held(drafting)
    totals = drafting.totals
    assert 0 < totals.accepted_draft_tokens < totals.draft_tokens
    assert totals.preemptions > 0
    assert totals.grammar_retries > 0


async def test_a_draft_that_is_confirmed_at_once_gives_the_same_tokens(eager, monkeypatch):
    confirmed, confirm = [], Sequence.confirm
    monkeypatch.setattr(Sequence, "confirm", lambda *given: confirmed.append(confirm(*given)))
    schema = record(name={"type": "string"}, tags={"type": "array", "items": {"type": ["string", "integer"]}})
    requests = [
        ask("red fox 123", constraint=schema, temperature=seed % 2, seed=seed, max_tokens=16 + seed)
        for seed in range(12)
    ]
    script = babbles([*WORDS, "\\", "\\h"])
    with monkeypatch.context() as patch:
        # With no shortcut: every mask is filled, and every token is reviewed.
        patch.setattr(Driver, "known_mask", lambda _: None)
        patch.setattr(Driver, "is_idle", lambda _: False)
        async with scripted_engine(script, speculate=False) as plain:
            expected = [await outcome(plain, request) for request in requests]
    assert not confirmed
    async with scripted_engine(script) as drafting:
        for _ in range(2):
            assert await asyncio.gather(*(outcome(drafting, request) for request in requests)) == expected
    assert len(confirmed) > 10


def ticket(name, age):
    return f"Ticket opened by {name} (aged {age}) this morning."


def extracts(prompt):
    name, _, rest = prompt.removeprefix("Ticket opened by ").partition(" (aged ")
    return json.dumps({"full_name": name, "age_in_years": int(rest.partition(")")[0])})


async def test_earlier_replies_teach_where_values_are_copied_from_but_only_under_the_same_salt(eager):
    async with scripted_engine(says(extracts)) as engine:

        async def passes(name, age, salt):
            request = ask(ticket(name, age), constraint=PERSON, cache_salt=salt)
            return (await generate(engine, request)).usage.forward_passes

        cold = await passes("Wendeline Oakhurst", 47, "first")
        for name, age in [("Bo Chen", 5), ("Ida Marsh", 82), ("Tom Yi", 19)]:
            await passes(name, age, "second")
        assert await passes("Wendeline Oakhurst", 47, "second") <= 2 < cold
        assert await passes("Wendeline Oakhurst", 47, "third") == cold


async def test_a_value_in_the_wrong_form_is_drafted_too(eager):
    def quotes_the_age(prompt):
        person = json.loads(extracts(prompt))
        return json.dumps(person | {"age_in_years": str(person["age_in_years"])})

    async with scripted_engine(says(quotes_the_age)) as engine:
        for name, age in [("Bo Chen", 5), ("Ida Marsh", 82), ("Tom Yi", 19), ("Ann Lee", 47)]:
            result = await generate(engine, ask(ticket(name, age), constraint=PERSON))
    assert json.loads(result.text)["age_in_years"] == 47
    assert result.usage.forward_passes <= 2


async def test_a_value_is_guessed_from_where_the_prompt_names_its_key(eager):
    prompt = "Full name: Wendeline Oakhurst\nAge in years: 47"
    async with scripted_engine(says('{"full_name": "Wendeline Oakhurst", "age_in_years": 47}')) as engine:
        result = await generate(engine, ask(prompt, constraint=PERSON))
    drafted = b"".join(token.piece for token in result.tokens if token.origin == "drafted")
    assert b"Wendeline Oakhurst" in drafted
    assert b"47" in drafted


async def test_a_value_that_repeats_another_of_its_reply_is_guessed_whole():
    schema = record(price={"type": "string"}, total={"type": "string"})
    prices = iter(["17,250", "9,400", "63,125", "48,375"])
    async with scripted_engine(says(lambda _: json.dumps({"price": price, "total": price}))) as engine:
        for price in prices:  # noqa: B007
            result = await generate(engine, ask(constraint=schema))
    total = result.tokens[[token.piece for token in result.tokens].index(b"total") :]
    assert b"48,375" in b"".join(token.piece for token in total if token.origin == "drafted")


async def test_free_text_is_guessed_from_the_prompt(eager):
    passage = "The tide comes in twice a day because the moon pulls on the sea as the planet turns."
    async with scripted_engine(says(passage)) as engine:
        usage = (await generate(engine, ask(f"Repeat:\n{passage}"))).usage
    assert usage.forward_passes <= 4 < usage.drafted_tokens


async def test_a_prediction_is_followed_past_an_edit_and_counted(eager):
    before = "def area(width, height):\n    return width * height\n\nprint(area(3, 4))\n"
    after = before.replace("area(width", "size(width")
    async with scripted_engine(says(after)) as engine:
        result = await generate(engine, ask(prediction=before))
    assert result.text == after
    assert result.usage.accepted_prediction_tokens > result.usage.completion_tokens / 2
    assert result.usage.rejected_prediction_tokens > 0


def paced(fixed, per_token, floor=0.0, step_tokens=256):
    cost_model = CostModel(step_tokens)
    for tokens in list(range(1, 41)) * 2:
        cost_model.observe(tokens, 1 + tokens % 3, max(floor, fixed + per_token * tokens))
    return cost_model


def pays(cost_model, chance, tokens, sequences=1, known=1):
    return cost_model.prices(known * sequences, sequences, sequences).pays(chance, tokens)


def test_a_guess_must_be_likelier_under_load_and_where_tokens_are_dear():
    cheap, dear = paced(0.010, 0.0001), paced(0.010, 0.002)
    assert pays(cheap, 0.2, 1)
    assert not pays(dear, 0.2, 1)
    assert pays(dear, 0.5, 1)
    assert not pays(dear, 0.5, 1, sequences=16)
    assert not pays(dear, 0.5, 10)
    assert pays(dear, 0.9, 1, sequences=16)


def test_a_doubtful_guess_is_fed_only_while_the_pass_waits_for_the_weights():
    cost_model = paced(0.006, 0.005, floor=0.040)
    assert pays(cost_model, 0.1, 1, known=2)
    assert not pays(cost_model, 0.1, 1, known=8)
    assert not pays(cost_model, 0.1, 8, known=2)


@settings(max_examples=5)
@given(seed=st.integers(0, 1000))
def test_the_fit_outlasts_noise_stalls_a_run_of_like_steps_and_a_slower_machine(seed):
    cost_model, random = CostModel(256), Random(seed)

    def run(sizes, steps, slowdown=1):
        for _ in range(steps):
            tokens = random.choice(sizes)
            noise = random.lognormvariate(0, 0.1) * (10 if random.random() < 0.02 else 1)
            seconds = max(0.040, 0.006 + 0.005 * tokens) * slowdown * noise
            cost_model.observe(tokens, random.randint(1, min(tokens, 8)), seconds)
        assert cost_model.floor == pytest.approx(0.040 * slowdown, rel=0.2)
        assert cost_model.per_token == pytest.approx(0.005 * slowdown, rel=0.2)
        assert cost_model.fixed < 0.018 * slowdown

    run([1, 2, 3, 4, 6, 9, 12, 16, 24, 32, 64, 256], 400)
    run([250, 256], 400)
    run([9, 10], 400, slowdown=2)


def test_full_steps_alone_are_not_taken_for_a_large_fixed_cost():
    cost_model, random = CostModel(256), Random(0)
    for tokens in [256, 256, 200, 256] * 4:
        cost_model.observe(tokens, 1, (0.006 + 0.005 * tokens) * random.lognormvariate(0, 0.1))
    assert cost_model.fixed < 20 * cost_model.per_token


async def test_nothing_is_guessed_where_even_a_sure_guess_would_not_pay(monkeypatch):
    assert paced(0.005, 0.00002, step_tokens=2048).prices(32, 32, 32)
    assert not paced(0.005, 0.00002, step_tokens=2048).prices(512, 512, 512)
    monkeypatch.setattr(CostModel, "prices", lambda *_: None)
    monkeypatch.delattr("formwork.engine.speculative.drafter.Proposer")
    async with scripted_engine(says("la la la la")) as engine:
        assert (await generate(engine, ask("la la la la"))).text == "la la la la"


async def test_forecasts_rest_once_they_have_cost_more_than_a_guess_would_save(monkeypatch):
    made, forecast = [], Proposer.forecast
    monkeypatch.setattr(Proposer, "forecast", lambda *given: made.append(1) or forecast(*given))
    monkeypatch.setattr(Prices, "patience", 3)
    monkeypatch.setattr(Prices, "pays", lambda *_: False)
    async with scripted_engine(says("la " * 40)) as engine:
        await generate(engine, ask(max_tokens=30))
    assert len(made) == 6


@given(
    st.lists(st.binary(max_size=6) | st.sampled_from([b'"', b'":', b' "', b",", b"12", b"\\"]), max_size=30)
)
def test_any_text_can_be_read_for_its_values_in_any_pieces(pieces):
    text, offset, key = bytearray(), 0, b""
    for piece in pieces:
        text += piece
        values, offset, key = read_values(text, offset, key)
        assert all(text[: each.end].endswith(each.text) for each in values)
        assert offset <= len(text) and len(field_at_end(text).value or b"") <= len(text)
