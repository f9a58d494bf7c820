// A pasted JSON Schema. The standard ignores unknown keys, so text that only looks like a schema allows
// any answer, and the server rightly accepts it. A person who typed it wants to know.

import { HOLD_SCHEMAS, KEYWORDS, MAP_TO_SCHEMAS } from "./constants.js";
import { named } from "./dom.js";
import { InputError } from "./errors.js";
import { childPointer, locate, readJson } from "./json.js";

const ANNOTATION =
  /^(?:\$.*|x-.*|id|definitions|title|description|default|examples?|deprecated|readOnly|writeOnly|content[A-Z].*|discriminator)$/;
// Where OpenAI's and Anthropic's response formats and tools keep their schema, and what stands beside it.
const WRAPPERS = ["response_format", "format", "json_schema", "schema", "function", "parameters", "input_schema"];
const BESIDE_WRAPPED = ["type", "name", "description", "strict"];
// A request has one of the first, and keeps its schema under one of the second.
const OF_A_REQUEST = ["messages", "input", "prompt", "model", "tools"];
const IN_A_REQUEST = [
  ...["response_format", "structured_outputs", "guided_json", "text", "output_config", "output_format"],
  ...["extra_body", "format", "json", "tools"],
];

const isObject = (value) => value instanceof Object && !Array.isArray(value);

/** The schema's text without any wrapper, warnings about it, and `placeOf(pointer)`. Throws an InputError. */
export function readSchema(text) {
  const { values, error } = readJson(text);
  if (error) throw new InputError("Not JSON", error.message, "constraint", error.place);
  const refuse = (message, pointer) => {
    throw new InputError("Not a schema", message, "constraint", locate(values, pointer));
  };
  const pasted = JSON.parse(text.trim());
  const [root, schema] = isRequest(pasted) ? inRequest("", pasted, refuse) : unwrap("", pasted, refuse);
  const placeOf = (pointer) => locate(values, root + pointer);
  const unknown = [...unknownKeys(schema, "")];

  if (isObject(schema) && Object.keys(schema).length && !Object.keys(schema).some(isKeyword)) {
    const key = Object.keys(schema).find((key) => !ANNOTATION.test(key)) ?? Object.keys(schema)[0];
    const name = JSON.stringify(ANNOTATION.test(key) ? "city" : key);
    const message =
      "No key here is a JSON Schema keyword that constrains a value, so any answer would pass. Describe " +
      `fields like this: \`{"type": "object", "properties": {${name}: {"type": "string"}}, "required": [${name}]}\``;
    refuse(message, childPointer(root, key));
  }

  const warnings = [];
  const rest = isRequest(pasted) ? "The rest of the request, with its messages," : "The wrapper around it";
  if (root) warnings.push(`The schema was taken from \`${root}\`. ${rest} was not sent.`);
  if (unknown.length) warnings.push(`Not JSON Schema keywords, and so not enforced: ${named(unknown)}.`);
  const { start, end } = values.get(root);
  return { schema: text.slice(start, end), warnings, placeOf };
}

const isKeyword = (key) => KEYWORDS.includes(key);

/** A schema for a record may have a field named `model`, but only under `properties`. */
function isRequest(value) {
  if (!isObject(value) || Object.keys(value).some((key) => isKeyword(key) && key !== "format")) return false;
  const holders = IN_A_REQUEST.filter((key) => value[key] instanceof Object);
  return Array.isArray(value.messages) || (holders.length > 0 && OF_A_REQUEST.some((key) => key in value));
}

function inRequest(pointer, value, refuse) {
  for (const key of IN_A_REQUEST.filter((key) => value[key] instanceof Object)) {
    const [at, member] = [childPointer(pointer, key), value[key]];
    const isHolder = ["structured_outputs", "text", "output_config", "extra_body"].includes(key);
    const found = isHolder ? inRequest(at, member, refuse) : unwrap(at, member, refuse);
    if (found) return found;
  }
  if (pointer) return null;
  const message = "This is a whole request, and it holds no JSON Schema. Put its messages in Instructions and Prompt, and another kind of constraint under its own name.";
  return refuse(message, childPointer("", Object.keys(value)[0]));
}

/** The pointer of the schema inside `value`, and the schema. */
function unwrap(pointer, value, refuse) {
  if (Array.isArray(value)) return inList(pointer, value, refuse);
  if (!isObject(value)) return [pointer, value];
  const rest = Object.keys(value).filter((key) => !BESIDE_WRAPPED.includes(key) || isObject(value[key]));
  const [key] = rest;
  const wraps = rest.length === 1 && WRAPPERS.includes(key) && isObject(value[key]);
  if (!wraps && ["json_object", "text"].includes(value.type) && pointer.endsWith("format")) {
    refuse('This format has no JSON Schema. For any object, write `{"type": "object"}` and clear Strict.', pointer);
  }
  return wraps ? unwrap(childPointer(pointer, key), value[key], refuse) : [pointer, value];
}

function inList(pointer, list, refuse) {
  const names = list.map((tool) => (tool?.function ?? tool)?.name);
  const areTools = list.length && list.every((tool) => tool?.function || tool?.parameters || tool?.input_schema);
  if (areTools && list.length === 1) return unwrap(childPointer(pointer, 0), list[0], refuse);
  const message = areTools
    ? `These are ${list.length} tools: ${named(names)}. The playground fills in one tool's arguments, so keep one.`
    : 'A schema is an object, and this is a list. For one of its values, write `{"enum": [...]}`, or use Choice.';
  return refuse(message, areTools ? childPointer(pointer, 1) : pointer);
}

function* unknownKeys(schema, pointer) {
  if (!isObject(schema)) return;
  for (const [key, value] of Object.entries(schema)) {
    const at = childPointer(pointer, key);
    if (MAP_TO_SCHEMAS.includes(key) || (HOLD_SCHEMAS.includes(key) && Array.isArray(value))) {
      for (const [step, child] of Object.entries(value ?? {})) yield* unknownKeys(child, childPointer(at, step));
    } else if (HOLD_SCHEMAS.includes(key)) {
      yield* unknownKeys(value, at);
    } else if (!isKeyword(key) && !ANNOTATION.test(key)) {
      yield at;
    }
  }
}
