"""Lists the public names that a server and a command line have, each as one string.

`first/interface.txt` is what these functions gave for the first release, commit c5ec40e.
`second/interface.txt` is what they gave in addition for the second, commit 303055d.
"""

import inspect
import json

import typer
from prometheus_client.parser import text_string_to_metric_families

USER = [{"role": "user", "content": "Hello"}]
FUNCTION = {"name": "stop", "parameters": {"properties": {"now": {"const": True}}, "required": ["now"]}}
CALLS = {"tool_choice": "required", "parallel_tool_calls": False}
REQUESTS = [
    ("/v1/chat/completions", {"messages": USER, "logprobs": True, "top_logprobs": 1, "token_origins": True}),
    (
        "/v1/chat/completions",
        {"messages": USER, "tools": [{"type": "function", "function": FUNCTION}], **CALLS},
    ),
    ("/v1/completions", {"prompt": "assistant\n", "logprobs": 0}),
    ("/v1/responses", {"input": "Hello"}),
    ("/v1/responses", {"input": "Hello", "tools": [{"type": "function", **FUNCTION}], **CALLS}),
]
OTHER_REQUESTS = [
    ("/v1/grammar/check", {"structured_outputs": {"regex": "a"}, "texts": ["a"]}),
    ("/v1/grammar/check", {"structured_outputs": {"json": {"type": "nothing"}}}),
    ("/tokenize", {"prompt": "Hello"}),
    ("/detokenize", {"tokens": [5]}),
]


def server_names(http):
    spec = http.get("/openapi.json").json()
    for route, methods in spec["paths"].items():
        for method, operation in methods.items():
            yield f"route {method.upper()} {route}"
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                yield from (f"request {route} {name}" for name in _fields(schema, spec, ""))
    for route in ("/", "/openapi.json"):
        if http.get(route).is_success:
            yield f"route GET {route}"
    for route in ("/health", "/v1/models"):
        yield from (f"reply {route} {name}" for name in _members(http.get(route).json()))
    for route, body in OTHER_REQUESTS:
        yield from (f"reply {route} {name}" for name in _members(http.post(route, json=body).json()))
    for route, body in REQUESTS:
        body = body | {"temperature": 0, "max_tokens": 40}
        yield from (f"reply {route} {name}" for name in _members(http.post(route, json=body).json()))
        stream = http.post(route, json=body | {"stream": True, "stream_options": {"include_usage": True}})
        for line in stream.text.splitlines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                yield from (f"event {route} {name}" for name in _members(event))
                yield f"event {route} type={event.get('type') or event['object']}"
    for family in text_string_to_metric_families(http.get("/metrics").text):
        for sample in family.samples:
            if sample.name.startswith("formwork_") and not sample.name.endswith("_created"):
                yield f"metric {sample.name} {family.type} {','.join(sorted(sample.labels))}".strip()


def command_names(app, settings):
    """Lists the commands, flags and variables. `settings` is the class that has all the settings."""
    yield from (
        f"variable {settings.model_config['env_prefix']}{name.upper()}" for name in settings.model_fields
    )
    schema = settings.model_json_schema()
    yield from (f"setting {name}" for name in _fields(schema, {}, "") if "=" in name)
    for name, command in typer.main.get_command(app).commands.items():
        prefix = command.context_settings.get("auto_envvar_prefix")
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield from (f"argument {name} {place} {each.name}" for place, each in enumerate(arguments))
        for option in command.params:
            if option not in arguments:
                yield from (f"flag {name} {flag}" for flag in (*option.opts, *option.secondary_opts))
                if option.envvar or prefix:
                    yield f"variable {option.envvar or f'{prefix}_{option.name.upper()}'} of {name}"


def library_names(package):
    """Each exported name, the public members of the classes, and the parameters of their methods."""
    for name in package.__all__:
        yield f"python {name}"
        if not inspect.isclass(exported := getattr(package, name)):
            continue
        for owner in exported.__mro__:
            if not owner.__module__.startswith(package.__name__):
                continue
            for member in {*vars(owner), *inspect.get_annotations(owner)}:
                if member == "__init__" or not member.startswith(("_", "model_")):
                    yield f"python {name}.{member}"
                    if inspect.isfunction(method := getattr(exported, member, None)):
                        parameters = inspect.signature(method).parameters
                        yield from (
                            f"python {name}.{member}({each})" for each in parameters if each != "self"
                        )


def _fields(schema, spec, path):
    """Each field's path, and each value that an enum allows."""
    if "$ref" in schema:
        schema = spec["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{path}={value}"
    for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")):
        if inner:
            yield from _fields(inner, spec, path)
    for name, member in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _fields(member, spec, f"{path}.{name}")


def _members(value, path=""):
    if isinstance(value, list):
        for item in value:
            yield from _members(item, path)
    # The keys of Completions' alternatives are tokens, and those of a tool's schema are the request's.
    elif isinstance(value, dict) and not path.endswith(("choices.logprobs.top_logprobs", ".parameters")):
        for name, member in value.items():
            yield f"{path}.{name}"
            yield from _members(member, f"{path}.{name}")
