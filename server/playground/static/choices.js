// The options of a Choice: one a line, or a list as it is written in code or in a sentence.

import { named } from "./dom.js";

const QUOTED = String.raw`"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'`;
const ITEM = new RegExp(String.raw`\s*(${QUOTED}|[^,\n]+?)\s*(?:,|$)`, "gy");
// A list in square brackets, or a tuple or a set of quoted strings.
const BRACKETED = /^(?:\[[^]*\]|\(\s*["'][^]*\)|\{\s*["'][^:]*\})$/;
const LIST_IN_AN_OBJECT = /^(?:\{\s*"\w+"\s*:\s*)+(\[[^]*\])[\s}]+$/;
const BULLET = /^(?:[-*•]|\d+[.)])\s/;

/** The options, and warnings wherever they are not simply the text's lines. */
export function readChoices(text) {
  const lines = pieces(text, "\n");
  const listed = itemsOf(text.trim(), lines);
  if (listed) {
    const warning = `Read as a list of ${listed.length}: ${named(listed)}. To keep the punctuation, write one option a line.`;
    return { options: listed, warnings: [warning] };
  }
  const warnings = [];
  if (lines.length === 1) warnings.push("There is one option, so the model has no choice. Write one option a line.");
  else if (lines.every((line) => BULLET.test(line))) warnings.push("Each line's bullet or number is part of its option.");
  return { options: lines, warnings };
}

function pieces(text, separator) {
  return text
    .split(separator)
    .map((piece) => piece.trim())
    .filter(Boolean);
}

/** The items of a list, or null where the text is none. A lone line is a list, since one option is no choice. */
function itemsOf(text, lines) {
  const member = text.match(LIST_IN_AN_OBJECT)?.[1];
  if (member) return itemsOf(member, pieces(member, "\n"));
  const inBrackets = BRACKETED.test(text) && (lines.length === 1 || !lines[0].endsWith(text.at(-1)));
  const byCommas = lines.length === 1 ? text.includes(",") : lines.slice(0, -1).every((line) => line.endsWith(","));
  if (!inBrackets && !byCommas) return lines.length === 1 && /[|;]/.test(text) ? pieces(text, /[|;]/) : null;
  const body = (inBrackets ? text.slice(1, -1) : text).trim();
  const items = [...body.matchAll(ITEM)];
  const isWhole = items.map(([match]) => match).join("") === body;
  return items.length && isWhole ? items.map(([, item]) => unquoted(item)) : null;
}

function unquoted(item) {
  if (!new RegExp(`^(?:${QUOTED})$`).test(item)) return item;
  try {
    return JSON.parse(item);
  } catch {
    return item.slice(1, -1).replace(/\\(['"\\])/g, "$1");
  }
}
