// A request, as JSON text and as code. It is an object of field names to JSON *text*, so that a schema
// travels exactly as it was typed.

import { readChoices } from "./choices.js";
import { InputError } from "./errors.js";
import { asPython } from "./json.js";
import { checkRegex } from "./regex.js";
import { readSchema } from "./schema.js";

const quote = JSON.stringify;
const indent = (text, by) => text.replaceAll("\n", `\n${by}`);
const block = (lines) => `\n  ${indent(lines.join(",\n"), "  ")}\n`;

export function asJson(fields) {
  return `{${block(Object.entries(fields).map(([name, json]) => `${quote(name)}: ${json}`))}}`;
}

export function encode(values) {
  return Object.fromEntries(Object.entries(values).map(([name, value]) => [name, quote(value)]));
}

/** The fields that carry the form's constraint, and warnings about it. Throws an InputError. */
export function readConstraint({ kind, constraint, strict, quotes }) {
  if (kind === "none") return { fields: {}, warnings: [] };
  if (!constraint.trim()) {
    throw new InputError("No constraint", "The constraint is empty. Write one, or choose None.", "constraint");
  }
  if (kind === "json") {
    const { schema, warnings } = readSchema(constraint);
    const named = asJson({ ...encode({ name: "answer", strict }), schema });
    const fields = {
      response_format: asJson({ type: quote("json_schema"), json_schema: named }),
      ...(quotes && encode({ structured_outputs: { quote: true } })),
    };
    return { fields, warnings };
  }
  if (kind === "choice") {
    const { options, warnings } = readChoices(constraint);
    return { fields: encode({ structured_outputs: { choice: options } }), warnings };
  }
  if (kind === "regex") checkRegex(constraint);
  const text = kind === "regex" ? constraint.replace(/\n+$/, "") : constraint;
  return { fields: encode({ structured_outputs: { [kind]: text } }), warnings: [] };
}

/** All fields but the constraint's. Throws an InputError. */
export function promptFields(model, { system, prompt, attachments, temperature, limit }) {
  if (!prompt.trim() && !attachments.length) {
    throw new InputError("No prompt", "The prompt is empty. Write one, or add a document.", "prompt");
  }
  const parts = [
    ...attachments.filter(({ isImage }) => isImage).map(({ url }) => ({ type: "image_url", image_url: { url } })),
    ...(prompt ? [{ type: "text", text: prompt }] : []),
    ...attachments
      .filter(({ isImage }) => !isImage)
      .map(({ name, url }) => ({ type: "file", file: { filename: name, file_data: url } })),
  ];
  const messages = [...(system.trim() ? [["system", system]] : []), ["user", attachments.length ? parts : prompt]];
  const lines = messages.map(([role, content]) => `{"role": "${role}", "content": ${quote(content)}}`);
  return {
    model: quote(model),
    messages: `[${block(lines)}]`,
    ...encode({ temperature, ...(limit && { max_tokens: limit }) }),
  };
}

export const evidenceField = ({ kind }) => (kind === "json" ? encode({ evidence: true }) : {});

// Copied code reads the key from the environment, since code gets pasted in public.

export function curlCode(fields, baseUrl, needsKey) {
  const shellQuote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${shellQuote(`${baseUrl}/chat/completions`)}`,
    "-H 'Content-Type: application/json'",
    ...(needsKey ? ['-H "Authorization: Bearer $FORMWORK_API_KEY"'] : []),
    // A file is too long for an argument.
    `--data-binary @- <<'EOF'\n${asJson(fields)}\nEOF\n`,
  ].join(" \\\n  ");
}

export function pythonCode({ structured_outputs, evidence, ...known }, baseUrl, needsKey) {
  const extra = { ...(structured_outputs && { structured_outputs }), ...(evidence && { evidence }) };
  const keywords = Object.keys(extra).length ? { ...known, extra_body: asJson(extra) } : known;
  return [
    ...(needsKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${quote(baseUrl)}, api_key=${needsKey ? 'os.environ["FORMWORK_API_KEY"]' : '"none"'})`,
    "reply = client.chat.completions.create(",
    ...Object.entries(keywords).map(([name, json]) => `    ${name}=${indent(asPython(json), "    ")},`),
    ")",
    "print(reply.choices[0].message.content)",
    ...(evidence ? ["print(reply.choices[0].evidence)"] : []),
    "",
  ].join("\n");
}
