"""A server over a scripted model that a test can steer and question, and the requests that tests share."""

import copy
import json
from contextlib import contextmanager

from tests.engine.scripted import ScriptedRunner, load_tokenizer, says, scripted_engine, text_of
from tests.server.harness import serving

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city.", "parameters": CITY}

THINKS_AND_CALLS = r"""
{%- if tools %}{{ '<|im_start|>system\n' }}
  {%- for tool in tools %}{{ tool | tojson }}{% endfor %}{{ '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\n' }}
  {%- if message.role == 'tool' %}{{ message.name + ' gave ' }}{% endif %}
  {%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>' }}{% endif %}
  {{- message.content }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- call.function.arguments | tojson + '}\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}
{%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"""


def tokenizer_with(template):
    tokenizer = copy.copy(load_tokenizer())
    tokenizer.chat_template = template
    return tokenizer


def json_format(schema, strict=True):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": strict}}


def events_of(response):
    """The data of each server-sent event, without the closing [DONE]."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    data = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(each) for each in data if each != "[DONE]"]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() >= {"message", "type", "param", "code"}
    return error


class Scripted:
    """A served, scripted model that a test can steer. It also has all that `harness.Served` has."""

    def __init__(self, served, runner):
        self._served = served
        self.runner = runner
        self.requests = []
        """The requests that reached the engine."""
        submit = served.engine.submit
        served.engine.submit = lambda request: self.requests.append(request) or submit(request)

    def __getattr__(self, name):
        return getattr(self._served, name)

    @property
    def prompt(self):
        return text_of(self.requests[-1].prompt).decode()

    def say(self, reply, **where):
        self.runner.script = says(reply, **where)

    def post(self, path, **body):
        return self.http.post(path, json={"model": "any", "temperature": 0} | body)

    def chat(self, **body):
        return self.post(CHAT, **{"messages": HELLO} | body)

    def choice(self, **body):
        response = self.chat(**body)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]


@contextmanager
def scripted_server(template=None, seconds_a_pass=0.0, **settings):
    runner = ScriptedRunner(says("Hello there."), seconds_a_pass)
    options = {name: settings[name] for name in ("max_running", "max_waiting") if name in settings}
    engine = scripted_engine(runner, template and tokenizer_with(template), **options)
    with serving(engine, **settings) as served:
        yield Scripted(served, runner)
