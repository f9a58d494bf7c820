// A pasted JSON Schema. The standard ignores unknown keys, so text that only looks like a schema allows
// any answer, and the server rightly accepts it. A person who typed it wants to know.

import { HOLD_SCHEMAS, KEYWORDS, MAP_TO_SCHEMAS } from "./constants.js";
import { InputError } from "./errors.js";
import { childPointer, locate, readJson } from "./json.js";

const ANNOTATION =
  /^(?:\$.*|x-.*|id|definitions|title|description|default|examples?|deprecated|readOnly|writeOnly|content[A-Z].*|discriminator)$/;
// Where OpenAI's and Anthropic's response formats and tools keep their schema, and what stands beside it.
const WRAPPERS = ["response_format", "format", "json_schema", "schema", "function", "parameters", "input_schema"];
const BESIDE_WRAPPED = ["type", "name", "description", "strict"];
const MAX_NAMED = 5;

const isObject = (value) => value instanceof Object && !Array.isArray(value);

/** The schema's text without any wrapper, warnings about it, and `placeOf(pointer)`. Throws an InputError. */
export function readSchema(text) {
  const { values, error } = readJson(text);
  if (error) throw new InputError("Not JSON", error.message, "constraint", error.place);
  const [root, schema] = unwrap("", JSON.parse(text.trim()));
  const placeOf = (pointer) => locate(values, root + pointer);
  const unknown = [...unknownKeys(schema, "")];

  if (isObject(schema) && Object.keys(schema).length && !Object.keys(schema).some(isKeyword)) {
    const key = Object.keys(schema).find((key) => !ANNOTATION.test(key)) ?? Object.keys(schema)[0];
    const name = JSON.stringify(ANNOTATION.test(key) ? "city" : key);
    const message =
      "No key here is a JSON Schema keyword that constrains a value, so any answer would pass. Describe " +
      `fields like this: \`{"type": "object", "properties": {${name}: {"type": "string"}}, "required": [${name}]}\``;
    throw new InputError("Not a schema", message, "constraint", placeOf(childPointer("", key)));
  }

  const warnings = [];
  if (root) warnings.push(`The schema was taken from \`${root}\`. The wrapper around it was not sent.`);
  if (unknown.length) {
    const named = unknown.slice(0, MAX_NAMED).map((pointer) => `\`${pointer}\``);
    const more = unknown.length > MAX_NAMED ? ` and ${unknown.length - MAX_NAMED} more` : "";
    warnings.push(`Not JSON Schema keywords, and so not enforced: ${named.join(", ")}${more}.`);
  }
  const { start, end } = values.get(root);
  return { schema: text.slice(start, end), warnings, placeOf };
}

const isKeyword = (key) => KEYWORDS.includes(key);

function unwrap(pointer, value) {
  if (!isObject(value)) return [pointer, value];
  const rest = Object.keys(value).filter((key) => !BESIDE_WRAPPED.includes(key) || isObject(value[key]));
  const [key] = rest;
  const wraps = rest.length === 1 && WRAPPERS.includes(key) && isObject(value[key]);
  return wraps ? unwrap(childPointer(pointer, key), value[key]) : [pointer, value];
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
