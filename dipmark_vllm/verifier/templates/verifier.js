"use strict";
// All HTML comes from the server's templates, which escape every text and name.
const byId = (id) => document.getElementById(id);
const api = `${location.pathname.replace(/\/?$/, "/")}v1/watermark/`;  // it may be served under a prefix
const SLOW_MS = 15000;
const GIVE_UP_MS = 15 * 60000;
const LIMIT_MB = Number(byId("files").dataset.limitMb);
const SUMMARIES_A_RUN = 100;
const JUNK = /^(\.DS_Store|Thumbs\.db|desktop\.ini|__MACOSX|\._.*|~\$.*)$/i;
const MAKE_IT_SMALLER = "If it is a .zip, unzip it and drop the folder on this page. Otherwise split it, or save it without its pictures.";

// An input is a pasted `text`, or a `file` with its `path`, or a `path` with the `problem` that keeps it here.
let chosen = [];  // the files that were last chosen or dropped
let inputs = [];  // of the check that is shown; each gains its `rows`, or else a `failure`
let summary = "";  // the latest, which is kept in case the verifier goes away
let running = null;  // an AbortController

class Failure extends Error {
  constructor(message, { stopsAll = false, isFinal = false } = {}) {
    super(message);
    Object.assign(this, { stopsAll, isFinal });
  }
}

function refusal(status, detail) {
  const cause = typeof detail === "string" && detail ? `${detail[0].toUpperCase()}${detail.slice(1).replace(/\.$/, "")}.` : "";
  if (status === 401) return new Failure(`${cause} Enter your key at the top of this page, and try again.`, { stopsAll: true });
  if (status === 413) return new Failure(`${cause || "It is too large."} ${MAKE_IT_SMALLER}`, { isFinal: true });
  if (cause && status < 500) return new Failure(cause, { stopsAll: status === 403 || status === 429, isFinal: status === 400 });
  return new Failure("The verifier is busy or has a fault. Try again in a minute, and tell whoever runs it if that does not help.");
}

function say(message, isFailure = false) {
  byId("status").textContent = message;
  byId("status").classList.toggle("failed", isFailure);
  if (isFailure) byId("status").scrollIntoView({ block: "center" });
}

function showControls(state) {
  byId("cancel").hidden = byId("progress").hidden = state !== "running";
  byId("retry").hidden = state !== "stopped";
}

function clearResults() {
  running?.abort();
  running = null;
  inputs = [];
  summary = "";
  byId("overview").replaceChildren();
  byId("results").replaceChildren();
  showControls("idle");
  say("");
}

async function post(path, body, signal) {
  const headers = {};
  if (typeof body === "string") headers["Content-Type"] = "application/json";
  const key = byId("key").value.trim();
  if (key) headers.Authorization = `Bearer ${key.replace(/[^ -~]/g, "?")}`;
  const response = await fetch(api + path, { method: "POST", headers, body, signal });
  if (response.ok) return response;
  if (response.status === 401) byId("key-field").hidden = false;  // it may have needed none when the page opened
  const answer = await response.json().catch(() => ({}));
  throw refusal(response.status, answer.detail);
}

function bodyFor({ text, file, path, exclude }) {
  const options = { detail: byId("tokens")?.checked ? "tokens" : "curve", sign: true };
  if (byId("prompt")?.value.trim()) options.prompt = byId("prompt").value;
  if (exclude) options.exclude = exclude;
  if (text) return JSON.stringify({ text, ...options });
  const form = new FormData();
  for (const [name, value] of Object.entries(options)) form.append(name, value);
  form.append("file", file, path);
  return form;
}

async function problemWith({ file, problem }) {
  if (!file) return problem;
  if (file.size > LIMIT_MB * 2 ** 20) return `It is larger than the limit of ${LIMIT_MB} MB. ${MAKE_IT_SMALLER}`;
  const canBeRead = await file.slice(0, 1).arrayBuffer().catch(() => null);
  return canBeRead ? null : "It was moved or changed, or cannot be opened. Choose it again.";
}

function explain(error, cancelled) {
  if (cancelled.aborted) return new Failure("You cancelled the check.", { stopsAll: true });
  if (error instanceof Failure) return error;
  if (error.name === "TimeoutError") return new Failure("The verifier did not answer in time. Try again, or split the file.");
  return new Failure("The verifier could not be reached. Check your connection, and try again.");
}

async function checkOne(input, cancelled) {
  input.failure = null;
  try {
    const problem = await problemWith(input);
    if (problem) throw new Failure(problem, { isFinal: true });
    const signal = AbortSignal.any([cancelled, AbortSignal.timeout(GIVE_UP_MS)]);
    const { sections } = await (await post("report", bodyFor(input), signal)).json();
    cancelled.throwIfAborted();
    byId("results").insertAdjacentHTML("beforeend", sections.map((section) => section.html).join(""));
    input.rows = sections.map((section) => section.row);
  } catch (error) {
    input.failure = explain(error, cancelled);
  }
}

const isWaiting = (input) => !input.rows && !input.failure?.isFinal;

function rowsOf({ rows, path, failure }) {
  if (rows) return rows;
  const folders = path.split("/");
  const name = folders.pop();
  const notes = [failure?.message ?? "The check stopped before this file had a result."];
  return [{ name, folder: folders.join("/"), verdict: "error", headline: "Could not be checked", checked_at: "", notes }];
}

// Returns the failure, if there was one.
async function fetchSummary() {
  const asked = inputs;
  const needsOne = inputs.length > 1 || inputs[0].rows?.length > 1;
  if (!needsOne) return null;
  try {
    const rows = JSON.stringify(inputs.flatMap(rowsOf));
    const html = await (await post("summary", rows, AbortSignal.timeout(SLOW_MS))).text();
    if (inputs === asked) summary = html;
    return null;
  } catch (error) {
    return explain(error, {});
  }
}

// Each file was a request of its own, so only the summary knows which results have a passage in common.
function showSharing() {
  for (const note of byId("overview").querySelectorAll("[data-for]")) {
    Object.assign(byId(note.dataset.for), { textContent: note.textContent, hidden: false });
    byId("exclusion").open = true;
  }
}

function showProgress(place) {
  const doing = inputs.length > 1 ? `Checking file ${place + 1} of ${inputs.length}` : "Checking";
  say(`${doing}…`);
  if (inputs.length > 1) Object.assign(byId("progress"), { max: inputs.length, value: place });
  else byId("progress").removeAttribute("value");
  return setTimeout(() => say(`${doing} is taking long. You can wait, or cancel.`), SLOW_MS);
}

function showFailure(failure) {
  const unchecked = inputs.filter((input) => !input.rows).length;
  const { path } = inputs[0];
  let outcome = "The summary may be missing or out of date.";
  if (unchecked && inputs.length > 1) outcome = `Files not checked: ${unchecked} of ${inputs.length}.`;
  else if (unchecked) outcome = `${path ?? "The text"} was not checked.`;
  showControls(failure.isFinal ? "idle" : "stopped");
  byId("retry").focus({ preventScroll: true });
  say(`${outcome} ${failure.message}`, true);
}

function showSuccess() {
  const [row] = inputs[0].rows ?? [];
  const counts = [...document.querySelectorAll(".counts li")].map((count) => count.textContent);
  const headlines = () => [row, ...row.parts.filter((part) => part.verdict === "watermarked")].map((each) => each.headline);
  const sharing = byId("overview").querySelector(".shared") ? " Marked texts have a passage in common." : "";
  say(`Done: ${summary ? counts.join("; ") : headlines().join(". ")}.${sharing}`);
  showControls("idle");
  const first = document.querySelector("section");
  first.querySelector("h2").focus({ preventScroll: true });
  first.scrollIntoView();
}

async function work() {
  const controller = (running = new AbortController());
  const isCurrent = () => running === controller;  // else the input changed, and nobody wants this result
  const summaryEvery = Math.ceil(inputs.length / SUMMARIES_A_RUN);
  let failure = null;
  showControls("running");
  for (const [place, input] of inputs.entries()) {
    if (!isWaiting(input)) continue;
    const slow = showProgress(place);
    await checkOne(input, controller.signal);
    clearTimeout(slow);
    if (!isCurrent()) return;
    // A file that can never be checked is only a row of the summary, unless it is alone.
    if (input.failure && (isWaiting(input) || inputs.length === 1)) failure = input.failure;
    if (input.failure?.stopsAll) break;
    if (input.rows && place < inputs.length - 1 && place % summaryEvery === 0) await fetchSummary();
    if (!isCurrent()) return;
  }
  const summaryFailure = await fetchSummary();
  if (!isCurrent()) return;
  byId("overview").innerHTML = summary;
  showSharing();
  failure ??= summaryFailure;
  if (failure) showFailure(failure);
  else showSuccess();
}

function start(wanted) {
  clearResults();
  const exclude = byId("exclude").value.trim();  // read once, so that it is the same for every file
  inputs = wanted.map((input) => ({ ...input, exclude }));
  work();
}

function startWithFiles(files) {
  if (!files.length) return;
  byId("text").value = "";
  chosen = files;
  start(chosen);
}

const asInput = (file) => ({ file, path: file.name });

async function inputsUnder(entry) {
  const path = entry.fullPath.slice(1);
  try {
    if (entry.isFile) return [{ path, file: await new Promise((...outcomes) => entry.file(...outcomes)) }];
    const found = [];
    for (const child of await childrenOf(entry)) {
      const hidden = { path: `${path}/${child.name}`, problem: "It is hidden, so it was not sent. Drop it by itself to check it." };
      found.push(child.name.startsWith(".") ? [hidden] : await inputsUnder(child));
    }
    return found.length ? found.flat() : [{ path, problem: "This folder is empty." }];
  } catch {
    return [{ path, problem: "It cannot be opened. Copy it to another folder, and drop that." }];
  }
}

async function childrenOf(folder) {
  const reader = folder.createReader();
  const children = [];
  let batch;  // a browser gives about a hundred at a time
  while ((batch = await new Promise((...outcomes) => reader.readEntries(...outcomes))).length) children.push(...batch);
  return children.filter((child) => !JUNK.test(child.name)).sort((one, other) => one.name.localeCompare(other.name));
}

function inputsIn(item) {
  const entry = item.webkitGetAsEntry();
  return entry?.isDirectory ? inputsUnder(entry) : [asInput(item.getAsFile())];
}

// A pasted text's verdict must never stand under another text. A file's has the file's name, so it stays.
function clearStaleResult() {
  const checked = inputs[0]?.text;
  if (checked && checked.trim() !== byId("text").value.trim()) clearResults();
}

function printAlone(section) {
  section.classList.add("alone");
  addEventListener("afterprint", () => section.classList.remove("alone"), { once: true });
  print();
}

document.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = byId("text").value;
  if (text.trim()) {
    chosen = [];
    byId("files").value = "";
    start([{ text }]);
  } else if (chosen.length) start(chosen);
  else say("Paste a text, or choose a file.", true);
});
byId("text").addEventListener("input", clearStaleResult);
byId("files").addEventListener("change", () => startWithFiles([...byId("files").files].map(asInput)));
byId("cancel").addEventListener("click", () => running?.abort());
byId("retry").addEventListener("click", work);
byId("results").addEventListener("click", ({ target }) => {
  if (target.matches("button.print")) printAlone(target.closest("section"));
});

const hasFiles = (event) => event.dataTransfer.types.includes("Files");
document.addEventListener("dragover", (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dropping"));
document.addEventListener("drop", async (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  document.body.classList.remove("dropping");
  byId("files").value = "";
  // A drop's items can be asked only before the first wait.
  const found = [...event.dataTransfer.items].filter((item) => item.kind === "file").map(inputsIn);
  startWithFiles((await Promise.all(found)).flat());
  byId("status").scrollIntoView({ block: "center" });
});
