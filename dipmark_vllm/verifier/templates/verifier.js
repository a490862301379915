"use strict";
// All HTML comes from the server's templates, which escape every text and name.
const byId = (id) => document.getElementById(id);
const api = `${location.pathname.replace(/\/?$/, "/")}v1/watermark/`;  // it may be served under a prefix
const SLOW_MS = 15000;
const GIVE_UP_MS = 15 * 60000;

let waiting = [];  // the files, or the one text, that have no result yet
let rows = [];
let total = 0;
let running = null;  // an AbortController

class Refusal extends Error {
  constructor(status, detail) {
    super(detail ? `${detail[0].toUpperCase()}${detail.slice(1)}.` : `The verifier answered with error ${status}.`);
    this.concernsOneFile = status === 400 || status === 413;
  }
}

function say(message, isFailure = false) {
  byId("status").textContent = message;
  byId("status").classList.toggle("failed", isFailure);
}

function showControls(state) {
  byId("cancel").hidden = byId("progress").hidden = state !== "running";
  byId("retry").hidden = state !== "stopped";
}

// A verdict must never stand under any other input than the one that it is about.
function clearResults() {
  running?.abort();
  running = null;
  waiting = [];
  rows = [];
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
  throw new Refusal(response.status, answer.detail ?? (response.status === 413 ? "it is too large" : ""));
}

function bodyFor(item) {
  const options = { detail: byId("tokens")?.checked ? "tokens" : "curve", sign: true };
  if (byId("prompt")?.value.trim()) options.prompt = byId("prompt").value;
  if (typeof item === "string") return JSON.stringify({ text: item, ...options });
  const form = new FormData();
  for (const [name, value] of Object.entries(options)) form.append(name, value);
  form.append("file", item);
  return form;
}

function addUnchecked(file, reason) {
  rows.push({ name: file.name, verdict: "error", headline: "Could not be checked", checked_at: "", notes: [reason] });
}

async function checkOne(item, signal) {
  const isFile = typeof item !== "string";
  if (isFile && !(await item.slice(0, 1).arrayBuffer().catch(() => null))) {
    return addUnchecked(item, "It is a folder, or it was moved or changed. Choose its files again.");
  }
  try {
    const { sections } = await (await post("report", bodyFor(item), signal)).json();
    signal.throwIfAborted();
    for (const { html, row } of sections) {
      byId("results").insertAdjacentHTML("beforeend", html);
      rows.push(row);
    }
  } catch (error) {
    if (!isFile || !error.concernsOneFile) throw error;
    addUnchecked(item, error.message);
  }
}

async function finish(signal) {
  const hasOverview = rows.length > 1 || !rows[0].anchor;
  if (hasOverview) {
    const html = await (await post("summary", JSON.stringify(rows), signal)).text();
    signal.throwIfAborted();
    byId("overview").innerHTML = html;
  }
  const counts = [...document.querySelectorAll(".counts li")].map((count) => count.textContent);
  say(hasOverview ? `Done: ${counts.join("; ")}.` : `Done: ${rows[0].headline}.`);
  showControls("idle");
  const first = document.querySelector("section");
  first.querySelector("h2").focus({ preventScroll: true });
  first.scrollIntoView();
}

function explain(error, signal) {
  if (error instanceof Refusal) return error.message;
  if (!signal.aborted) return "The verifier could not be reached. Check your connection.";
  return signal.reason === "timeout" ? "The verifier did not answer in time." : "You cancelled the check.";
}

async function work() {
  const controller = (running = new AbortController());
  const timers = [];
  showControls("running");
  try {
    while (waiting.length) {
      const done = total - waiting.length;
      const doing = total > 1 ? `Checking file ${done + 1} of ${total}` : "Checking";
      say(`${doing}…`);
      if (total > 1) Object.assign(byId("progress"), { max: total, value: done });
      else byId("progress").removeAttribute("value");
      timers.splice(0).forEach(clearTimeout);
      timers.push(setTimeout(() => say(`${doing} is taking long. You can wait, or cancel.`), SLOW_MS));
      timers.push(setTimeout(() => controller.abort("timeout"), GIVE_UP_MS));
      await checkOne(waiting[0], controller.signal);
      if (running !== controller) return;
      waiting.shift();
    }
    await finish(controller.signal);
  } catch (error) {
    if (running !== controller) return;  // the input changed, and nobody wants this result
    const left = total > 1 ? `${waiting.length} of ${total} files are not checked.` : "Nothing was checked.";
    say(`${explain(error, controller.signal)} ${waiting.length ? left : ""}`, true);
    showControls("stopped");
    byId("retry").focus();
  } finally {
    timers.forEach(clearTimeout);
  }
}

function start() {
  clearResults();
  const files = [...byId("files").files];
  const text = byId("text").value;
  if (!files.length && !text.trim()) return say("Paste a text, or choose a file.", true);
  waiting = files.length ? files : [text];
  total = waiting.length;
  work();
}

function startWithFiles() {
  byId("text").value = "";
  if (byId("files").files.length) start();
  else clearResults();
}

document.querySelector("form").addEventListener("submit", (event) => {
  event.preventDefault();
  start();
});
byId("text").addEventListener("input", () => {
  byId("files").value = "";
  clearResults();
});
byId("prompt")?.addEventListener("input", clearResults);
byId("files").addEventListener("change", startWithFiles);
byId("cancel").addEventListener("click", () => running?.abort());
byId("retry").addEventListener("click", work);

const hasFiles = (event) => event.dataTransfer.types.includes("Files");
document.addEventListener("dragover", (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dropping"));
document.addEventListener("drop", (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  document.body.classList.remove("dropping");
  byId("files").files = event.dataTransfer.files;
  startWithFiles();
});
