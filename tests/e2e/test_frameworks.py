"""Each framework on its default route, with its default way of getting typed output."""

import agents
import instructor
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from tests.e2e.tasks import EXTRACT, NAME, QUESTION, REPORT, Forecast, Person, user, weather_tool
from tests.server.scripting import scripted_server

pytestmark = pytest.mark.usefixtures("openai_variables")
FEW_TURNS = pydantic_ai.UsageLimits(request_limit=4)


@pytest.fixture
def calls_then_says(openai_variables, monkeypatch):
    """Scripts a model that calls a tool and then answers, so an agent's loop needs no judgement."""
    call = '{"tool": "get_weather", "arguments": {"city": "Oslo"}}'
    with scripted_server() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        yield lambda answer: server.say(lambda prompt: answer if REPORT in prompt else call)


def test_instructor():
    client = instructor.from_provider(f"openai/{NAME}")
    ask = {"response_model": Person, "messages": user(EXTRACT), "temperature": 0, "max_retries": 0}
    assert isinstance(client.create(**ask), Person)
    *_, last = client.create_partial(**ask)
    assert Person.model_validate(last.model_dump())


def test_langchain_structured_output():
    structured = ChatOpenAI(model=NAME, temperature=0).with_structured_output(Person)
    assert isinstance(structured.invoke(EXTRACT), Person)
    assert isinstance(list(structured.stream(EXTRACT))[-1], Person)


def test_langchain_tool_loop():
    function, cities = weather_tool()
    get_weather = tool(function)
    model = ChatOpenAI(model=NAME, temperature=0, max_tokens=60)
    asked = model.bind_tools([get_weather], tool_choice="get_weather").invoke(QUESTION)
    results = [get_weather.invoke(call) for call in asked.tool_calls]
    assert len(cities) == 1
    assert model.invoke([HumanMessage(QUESTION), asked, *results]).content


async def test_pydantic_ai_typed_output():
    agent = pydantic_ai.Agent(f"openai:{NAME}", output_type=Person, model_settings={"temperature": 0})
    assert isinstance((await agent.run(EXTRACT)).output, Person)
    async with agent.run_stream(EXTRACT) as stream:
        assert isinstance(await stream.get_output(), Person)


async def test_pydantic_ai_tool_then_typed_output(calls_then_says):
    calls_then_says('{"tool": "final_result", "arguments": {"sky": "snowing"}}')
    get_weather, cities = weather_tool()
    agent = pydantic_ai.Agent(f"openai:{NAME}", output_type=Forecast, tools=[get_weather])
    result = await agent.run(QUESTION, model_settings={"temperature": 0}, usage_limits=FEW_TURNS)
    assert (cities, result.output.sky) == (["Oslo"], "snowing")


def openai_agent(**options):
    """Sets up an OpenAI agent. The SDK keeps one HTTP client for good, so its tests share an event loop."""
    return agents.Agent("tester", model=NAME, model_settings=agents.ModelSettings(temperature=0), **options)


@pytest.mark.asyncio(loop_scope="module")
async def test_openai_agents_typed_output():
    agent = openai_agent(output_type=Person)
    assert isinstance((await agents.Runner.run(agent, EXTRACT)).final_output, Person)


@pytest.mark.asyncio(loop_scope="module")
async def test_openai_agents_streamed_tool_then_typed_output(calls_then_says):
    calls_then_says('{"sky": "snowing"}')
    get_weather, cities = weather_tool()
    agent = openai_agent(output_type=Forecast, tools=[agents.function_tool(get_weather)])
    result = agents.Runner.run_streamed(agent, QUESTION, max_turns=4)
    steps = [event.name async for event in result.stream_events() if event.type == "run_item_stream_event"]
    assert steps == ["tool_called", "tool_output", "message_output_created"]
    assert (cities, result.final_output.sky) == (["Oslo"], "snowing")
