// A regex that was pasted with the delimiters of a programming language.

import { InputError } from "./errors.js";

const LITERALS = [
  /^\/(?<body>(?:\\.|\[(?:\\.|[^\]\\])*\]|[^/\\[])+)\/(?<flags>[dgimsuvy]*)$/,
  /^r(["'])(?<body>.+)\1$/,
  // Plain quotes may be meant, unless an anchor stands inside them.
  /^(["'`])(?<body>\^.*|.*[^\\]\$)\1$/,
];

/** Throws an InputError. It doesn't strip the delimiters itself, since `/usr/` may be meant as it stands. */
export function checkRegex(text) {
  const literal = text.trim();
  const match = LITERALS.map((pattern) => pattern.exec(literal)).find(Boolean);
  if (!match) return;
  const flags = (match.groups.flags ?? "").replace(/[^is]/g, "");
  const message =
    `Write the pattern without its delimiters: \`${flags && `(?${flags})`}${match.groups.body}\`. ` +
    `If the answer should start with ${literal[0]}, write \`[${literal[0]}]\`.`;
  const start = text.indexOf(literal);
  throw new InputError("Not a pattern", message, "constraint", { start, end: start + literal.length });
}
