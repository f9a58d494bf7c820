import { Answer } from "./answer.js";
import { BASE_URL, call, chunksOf } from "./api.js";
import { $, toast } from "./dom.js";
import { InputError } from "./errors.js";
import { Form } from "./form.js";
import { placeOfRefusal } from "./places.js";
import { asJson, curlCode, encode, evidenceField, promptFields, pythonCode, readConstraint } from "./request.js";
import { Results } from "./results.js";
import { load, save } from "./storage.js";

const STREAMING = { stream: true, stream_options: { include_usage: true }, token_origins: true };

let baseModel = "formwork";
let running = null;

const apiKey = () => $("#api-key").value.trim();
const form = new Form();
const results = new Results(form);
const modelFor = ({ adapter }) => adapter || baseModel;

async function showModels() {
  let label, isReady;
  try {
    const { data } = await (await call("models", { key: apiKey() })).json();
    const [base, ...adapters] = data;
    label = baseModel = base.id;
    isReady = true;
    form.offer(adapters.map(({ id }) => id), base.vision);
  } catch (error) {
    label = error.status === 401 ? "Needs an API key" : "Not connected";
  }
  $("#model").textContent = label;
  $("#model").classList.toggle("ready", Boolean(isReady));
}

function showFailure(answer, error, sent) {
  if (error.name === "AbortError") return answer.setState("cut", "Stopped");
  answer.fail(error.label ?? (error.status === 400 ? "Refused" : "Failed"), error.message);
  pointAtCause(error, sent);
}

function pointAtCause(error, sent) {
  const place = error.code?.startsWith("constraint_") ? placeOfRefusal(error, sent) : error.place;
  if (place && form.read().constraint === sent.constraint) {
    form.editor.paint();
    form.editor.refuse(error.message, place);
  } else if (error instanceof InputError) {
    form.inputs[error.input].focus();
  } else if (error.status === 401) {
    $("#api-key").focus();
  }
}

/** The answers to fetch, each with the fields that it adds to the request. */
function plan(comparing, sent) {
  const queued = (title) => new Answer(title, "waiting", "Waiting");
  if (!comparing) return [[queued("Answer"), evidenceField(sent)]];
  // One seed, so that they are comparable, and a salt each, so that neither gains from earlier requests.
  const [seed, ...salts] = crypto.getRandomValues(new Uint32Array(3));
  const [on, off] = salts.map((salt) => ({ seed, cache_salt: `playground-${salt}` }));
  return [
    [queued("Forced runs and guesses on"), encode(on)],
    [queued("Both off"), encode({ ...off, coalesce: false, speculate: false })],
  ];
}

async function run(comparing) {
  running?.abort();
  const controller = (running = new AbortController());
  const post = (route, fields) =>
    call(route, { key: apiKey(), body: asJson(fields), signal: controller.signal });
  const sent = form.read();
  const runs = plan(comparing, sent);
  const answers = runs.map(([answer]) => answer);

  form.editor.paint();
  results.start(sent, answers);
  $("#answers").scrollIntoView({ block: "nearest" });
  $("#stop").hidden = false;
  try {
    const fields = promptFields(modelFor(sent), sent);
    const constraint = readConstraint(sent);
    for (const warning of constraint.warnings) answers[0].warn(warning);
    // Otherwise only the first would pay for compiling the constraint.
    if (comparing && sent.kind !== "none") await post("grammar/check", { ...constraint.fields, texts: "[]" });
    // In turn: together they would share forward passes, and each would slow the other.
    for (const [answer, extra] of runs) {
      const body = { ...fields, ...constraint.fields, ...encode(STREAMING), ...extra };
      await answer.receive(() => post("chat/completions", body).then(chunksOf), sent);
    }
  } catch (error) {
    const [failed, ...notReached] = answers.filter((answer) => !answer.ended);
    showFailure(failed, error, sent);
    for (const answer of notReached) answer.root.remove();
    answers.length -= notReached.length;
  } finally {
    if (running === controller) $("#stop").hidden = true;
    // The server may have gone, or come back with another model.
    showModels();
  }
  results.finish(answers);
}

async function copy(asCode) {
  if (!form.root.reportValidity()) return;
  const sent = form.read();
  let code;
  try {
    const fields = { ...promptFields(modelFor(sent), sent), ...readConstraint(sent).fields, ...evidenceField(sent) };
    code = asCode(fields, BASE_URL, Boolean(apiKey()));
  } catch (error) {
    if (!error.place) toast(error.message);
    return pointAtCause(error, sent);
  }
  try {
    await navigator.clipboard.writeText(code);
    toast("Copied");
  } catch {
    // Browsers give the clipboard only to HTTPS and localhost.
    $("#copy-by-hand").showModal();
    Object.assign($("#copy-by-hand textarea"), { value: code }).select();
  }
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme
    ? dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
  save("theme", dataset.theme, "localStorage");
}

form.addEventListener("open", ({ detail: { name, isNew } }) => {
  if (isNew) running?.abort();
  results.open(name);
});
form.addEventListener("fork", ({ detail: { name } }) => results.fork(name));
form.addEventListener("delete", () => results.discard());
form.addEventListener("edit", () => results.compareWithForm());
form.root.addEventListener("submit", (event) => {
  event.preventDefault();
  run(event.submitter === $("#compare"));
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.root.requestSubmit();
  }
});
$("#stop").addEventListener("click", () => running.abort());
$("#copy-curl").addEventListener("click", () => copy(curlCode));
$("#copy-python").addEventListener("click", () => copy(pythonCode));
$("#api-key").addEventListener("change", showModels);
$("#theme").addEventListener("click", switchTheme);

document.documentElement.dataset.theme = load("theme", "localStorage") ?? "";
form.openLast();
showModels();
