// A JSON answer as rows: each value with its confidence and its passage in the prompt.

import { element } from "./dom.js";
import { readJson } from "./json.js";
import { placesIn } from "./places.js";

const SURE = 0.9;
const DOUBTFUL = 0.5;
const EXCERPT_MARGIN = 60;

const percent = new Intl.NumberFormat("en", { style: "percent" }).format;

/**
 * An answer's finished leaves and empty containers, in its order. Each has its item of `evidence`, the
 * `reason` why the server touched it, and its `passage` if that lies in the prompt and not in a document.
 */
export function readFields({ text, evidence, interventions }, prompt) {
  const items = new Map(evidence.map((item) => [item.pointer, item]));
  const reasons = new Map(interventions.map(({ pointer, reason }) => [pointer, reason]));
  const placeOf = placesIn(prompt);
  return [...readJson(text).values].flatMap(([pointer, { path, start, end }]) => {
    const [json, item] = [text.slice(start, end), items.get(pointer)];
    if (!item && !/^[[{]\s*[\]}]$/.test(json)) return [];
    const passage = item?.span && item.span.file === undefined ? placeOf(item.span) : null;
    return { pointer, path, json, reason: reasons.get(pointer), ...item, passage };
  });
}

/** `select` is called with the passage of the row that the user points at. */
export function fieldRows(fields, { prompt, attachments }, select) {
  const rows = document.createDocumentFragment();
  const source = attachments.length ? "the prompt or its documents" : "the prompt";
  const hasImages = attachments.some(({ isImage }) => isImage);
  for (const field of fields) {
    const { path, json, confidence, span, passage, probabilities, reason } = field;
    const isText = json[0] === '"' && json !== '""';
    // A listed choice, a null or what was read from an image needn't stand in the text.
    const unfounded = !span && !probabilities && !hasImages && (isText || /^[-\d]/.test(json));
    const value = element("span", { className: isText ? "value" : "value literal" }, isText ? JSON.parse(json) : json);
    const summary = element(
      "summary",
      { onpointerenter: () => select(passage), onfocus: () => select(passage) },
      element("span", { className: "name" }, nameOf(path)),
      element("span", {}, value, unfounded ? element("small", {}, `Not in ${source}`) : ""),
      confidence === undefined ? "" : gauge(confidence),
      reason ? element("small", { className: "touched" }, reason) : "",
    );
    const origin = passage ? excerpt(prompt, passage) : span ? inDocument(span) : ["No passage has this value."];
    const more = [element("p", { className: "excerpt" }, ...origin), ...odds(probabilities)];
    rows.append(element("details", { name: "field", ontoggle: keepInView }, summary, ...more));
  }
  return rows;
}

function keepInView({ target }) {
  if (target.open) target.scrollIntoView({ block: "nearest" });
}

function nameOf(path) {
  const steps = path.map((step, depth) => (typeof step === "number" ? `[${step}]` : depth ? `.${step}` : step));
  return steps.join("") || "Answer";
}

function gauge(probability) {
  const meter = element("meter", { low: DOUBTFUL, high: SURE, optimum: 1, value: probability, ariaHidden: true });
  return element("span", { className: "confidence" }, meter, percent(probability));
}

function inDocument({ page, text }) {
  return [page ? `On page ${page}: ` : "In the document: ", element("mark", {}, text)];
}

function excerpt(source, { start, end }) {
  const [from, to] = [Math.max(start - EXCERPT_MARGIN, 0), end + EXCERPT_MARGIN];
  // Where the text is cut, so is the broken word, and with it any half of a surrogate pair.
  let [before, after] = [source.slice(from, start), source.slice(end, to)];
  if (from > 0) before = before.replace(/^(?:\S*\s|.)/su, "… ");
  if (to < source.length) after = after.replace(/(?:\s\S*|.)$/su, " …");
  return [before, element("mark", {}, source.slice(start, end)), after];
}

function odds(probabilities = {}) {
  return Object.entries(probabilities)
    .sort(([, a], [, b]) => b - a)
    .map(([option, share]) => element("p", { className: "option" }, element("span", {}, option), gauge(share)));
}
