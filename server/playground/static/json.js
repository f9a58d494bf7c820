// JSON as it was written. `JSON.parse` would lose its places, reorder numeric keys and round large numbers,
// and its errors often name no place.

/** A string, which may lack its closing quote; a punctuation mark; or a run of anything else. */
export const TOKEN = /"[^"\\\n]*(?:\\.[^"\\\n]*)*"?|[{}[\],:]|[^ \t\r\n{}[\],:"]+/g;

const LITERAL = /^(?:true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?)$/;
const IN_STRING = /\\(?:["\\/bfnrt]|u[\da-fA-F]{4})|(?<fault>\\.|[\0-\x1f])|(?<closer>(?!^)")/g;
const CLOSERS = { "{": "}", "[": "]" };
const MAX_DEPTH = 200;

// Habits from other languages, by how the token starts.
const ADVICE = [
  [/^true$/i, "JSON writes this as `true`."],
  [/^false$/i, "JSON writes this as `false`."],
  [/^(?:none|null|nil|undefined)$/i, "JSON writes this as `null`."],
  [/^['‘’“”„]/, 'JSON needs straight double quotes: `"`.'],
  [/^(?:\/[/*]|#)/, "JSON has no comments."],
  [/^```/, "Remove the code fence."],
  [/^[\p{Z}\p{C}]/u, "This is an invisible character, such as a no-break space. Replace it with a plain space."],
];

class JsonError extends Error {
  constructor(message, { start, end }) {
    super(message);
    this.place = { start, end };
  }
}

export const childPointer = (pointer, key) =>
  `${pointer}/${String(key).replaceAll("~", "~0").replaceAll("/", "~1")}`;

/**
 * `values` maps a JSON pointer to `{path, keyStart, start, end}`, for every value that is complete before the
 * `error`, if there is one. A container comes after what it holds.
 */
export function readJson(text) {
  const values = new Map();
  // A byte-order mark comes along with text pasted from some files.
  const tokens = text.replace(/^\uFEFF/, " ").matchAll(TOKEN);
  const open = [];
  let token, previous;

  function advance() {
    const { 0: word = "", index: start = text.length } = tokens.next().value ?? {};
    [previous, token] = [token, { word, start, end: start + word.length }];
    return previous;
  }

  function unexpected(message) {
    const opener = open.at(-1);
    if (!token.word && opener) throw new JsonError(`This \`${opener.word}\` is never closed.`, opener);
    throw new JsonError(ADVICE.find(([pattern]) => pattern.test(token.word))?.[1] ?? message, token);
  }

  function readKey() {
    if (token.word[0] !== '"') unexpected("A key in double quotes must come here.");
    checkString(token);
    const key = JSON.parse(advance().word);
    if (token.word !== ":") unexpected("A colon is missing before this.");
    advance();
    return key;
  }

  function readMembers(pointer, path) {
    if (open.push(token) > MAX_DEPTH) unexpected(`This nests more than ${MAX_DEPTH} levels deep.`);
    const closer = CLOSERS[advance().word];
    for (let index = 0; token.word !== closer; index++) {
      if (index > 0) {
        if (/^[\]}]/.test(token.word)) unexpected(`A \`${closer}\` is missing before this.`);
        if (token.word !== ",") unexpected("A comma is missing before this.");
        advance();
        if (token.word === closer) throw new JsonError(`No comma may come before \`${closer}\`.`, previous);
      }
      const keyStart = token.start;
      const step = closer === "}" ? readKey() : index;
      readValue(childPointer(pointer, step), [...path, step], keyStart);
    }
    open.pop();
  }

  function readValue(pointer, path, keyStart) {
    const { word, start } = token;
    if (word === "{" || word === "[") readMembers(pointer, path);
    else if (word[0] === '"') checkString(token);
    else if (!LITERAL.test(word)) unexpected("A value must come here. Text needs double quotes.");
    values.set(pointer, { path, keyStart, start, end: advance().end });
  }

  try {
    advance();
    readValue("", [], token.start);
    if (token.word) unexpected("The JSON has already ended before this.");
    return { values };
  } catch (error) {
    if (error instanceof JsonError) return { values, error };
    throw error;
  }
}

function checkString(token) {
  for (const { groups, index } of token.word.matchAll(IN_STRING)) {
    if (groups.closer) return;
    if (!groups.fault) continue;
    const start = token.start + index;
    const message = groups.fault.startsWith("\\")
      ? `JSON has no such escape. For a backslash, write two: \`\\${groups.fault}\`.`
      : "A control character in a string must be escaped, as `\\t` is for a tab.";
    throw new JsonError(message, { start, end: start + groups.fault.length });
  }
  throw new JsonError("This string is not closed on its line.", token);
}

/** The place of a JSON pointer with its key, or of its deepest ancestor that is among `values`. */
export function locate(values, pointer) {
  while (!values.has(pointer)) pointer = pointer.slice(0, Math.max(pointer.lastIndexOf("/"), 0));
  const { keyStart: start, end } = values.get(pointer);
  return { start, end };
}

export function asPython(text) {
  const words = new Map([
    ["true", "True"],
    ["false", "False"],
    ["null", "None"],
  ]);
  // Written afresh, a string has none of the escapes that Python reads differently.
  return text.replace(TOKEN, (token) =>
    token[0] === '"' ? JSON.stringify(JSON.parse(token)) : (words.get(token) ?? token),
  );
}
