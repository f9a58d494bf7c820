import asyncio
import json
from random import Random

import pytest

from formwork.engine.cache.specs import RecurrentSpec, WindowSpec
from formwork.engine.core.sequence import Sequence
from formwork.engine.speculative.cost_model import CostModel
from formwork.engine.thinking import Thinking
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
    monkeypatch.setattr(CostModel, "pays", lambda *_: True)
    monkeypatch.setattr(CostModel, "may_pay", lambda *_: True)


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


def paced(fixed, per_token):
    cost_model = CostModel()
    for tokens in list(range(1, 41)) * 2:
        cost_model.observe(tokens, 1 + tokens % 3, fixed + per_token * tokens)
    return cost_model


def test_a_guess_must_be_likelier_under_load_and_where_tokens_are_dear():
    cheap, dear = paced(0.010, 0.0001), paced(0.010, 0.002)
    assert cheap.pays(0.1, 1, sequences=1)
    assert not dear.pays(0.1, 1, sequences=1)
    assert dear.pays(0.5, 1, sequences=1)
    assert not dear.pays(0.5, 1, sequences=16)
    assert not dear.pays(0.5, 10, sequences=1)
    assert dear.pays(0.9, 1, sequences=16)


async def test_nothing_is_guessed_where_even_a_sure_guess_would_not_pay(monkeypatch):
    assert paced(0.005, 0.00002).may_pay(sequences=32)
    assert not paced(0.005, 0.00002).may_pay(sequences=512)
    monkeypatch.setattr(CostModel, "may_pay", lambda *_: False)
    monkeypatch.delattr("formwork.engine.speculative.drafter.Proposer")
    async with scripted_engine(says("la la la la")) as engine:
        assert (await generate(engine, ask("la la la la"))).text == "la la la la"
