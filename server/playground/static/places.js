// From the server's places to the browser's. The server counts code points, and JavaScript UTF-16 units.

import { readSchema } from "./schema.js";

/** A function from a span of code points in `text` to its place. */
export function placesIn(text) {
  const offsets = [0];
  for (const character of text) offsets.push(offsets.at(-1) + character.length);
  return ({ start, end }) => ({ start: offsets[start] ?? text.length, end: offsets[end] ?? text.length });
}

/** Where in the constraint's text the server's refusal points, or null if it names no place. */
export function placeOfRefusal({ message, pointer, keyword }, { kind, constraint }) {
  if (kind === "json" && pointer != null) {
    const toKeyword = keyword && !pointer.endsWith(`/${keyword}`) ? `/${keyword}` : "";
    return readSchema(constraint).placeOf(pointer + toKeyword);
  }
  if (kind === "regex") {
    const [, part, start] = message.match(/has `(.+?)` at character (\d+)/) ?? [];
    return part ? placesIn(constraint)({ start: +start, end: +start + part.length }) : null;
  }
  return kind === "grammar" ? placeInGrammar(message, constraint) : null;
}

function placeInGrammar(message, grammar) {
  const lines = grammar.split("\n");
  const [, ebnfLine, column = 1] = message.match(/broken at line (\d+), column (\d+)/) ?? [];
  // llguidance writes a place in Lark as `line(column)`, where only the line is exact.
  const [, larkLine] = message.match(/(?:on line |compiled: (?:at )?)(\d+)[.(]/) ?? [];
  const [, rule] = message.match(/rule `([\w-]+)` can never end/) ?? [];
  const index = rule
    ? lines.findIndex((line) => line.split("::=")[0].trim() === rule)
    : (ebnfLine ?? larkLine) - 1;
  const line = lines[index];
  if (line === undefined) return null;
  const lineStart = lines.slice(0, index).reduce((offset, before) => offset + before.length + 1, 0);
  const { start } = placesIn(line)({ start: column - 1 });
  const length = ebnfLine ? line.slice(start).match(/^(?:[\w-]+|.?)/u)[0].length : line.length;
  return { start: lineStart + start, end: lineStart + start + length };
}
