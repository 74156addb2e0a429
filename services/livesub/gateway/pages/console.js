// Starts sessions and lists them.

import { get, request, sessionPath } from "./api.js";
import { Microphone } from "./microphone.js";
import { $, clone, on, setText, showIfAny, showProblem, showState, sleep, syncChildren } from "./page.js";
import { attachedId, refresh } from "./session.js";

const POLL_MS = 1000;
const fields = $("#new").elements;
let microphone = null;
let defaults = null;

function showSource() {
  for (const group of document.querySelectorAll("[data-source]")) {
    group.hidden = group.disabled = !group.dataset.source.includes(fields.source.value);
  }
}

async function start() {
  const source = fields.source.value;
  const [file] = fields.file.files;
  const realtime = source !== "microphone" && fields.realtime.checked;
  const plan = {
    from: fields.from.value.trim(),
    to: fields.to.value.split(",").map((name) => name.trim()).filter(Boolean),
    latency: fields.latency.value,
    trace: fields.trace.checked,
    live: source === "microphone",
    ...(source === "url" && { feed: { url: fields.url.value.trim() }, realtime }),
  };
  if (source === "microphone" && microphone?.sessionId) {
    throw new Error(`The microphone is in use: end session ${microphone.sessionId} first.`);
  }
  const opened = source === "microphone" ? await Microphone.open() : null;
  let id;
  try {
    setText(fields.start, "Loading the models…");
    ({ id } = await (await request("POST", "v1/sessions", plan)).json());
    if (opened) {
      opened.onlevel = (level) => ($("#level").value = level);
      await (microphone = opened).sendTo(id);
    } else if (source === "file") {
      setText(fields.start, "Uploading…");
      await request("PUT", `${sessionPath(id)}/media?realtime=${realtime}`, file);
    }
    location.hash = id;
  } catch (error) {
    opened?.close();
    if (id) await request("DELETE", sessionPath(id)).catch(() => {});
    throw error;
  }
}

function sessionItem(id) {
  const item = clone("#session-item");
  $("a", item).href = `#${id}`;
  $(".name", item).textContent = id;
  return item;
}

async function update() {
  if (!defaults) {
    defaults = await get("v1/settings");
    fields.from.value ||= defaults.from;
    fields.to.value ||= defaults.to.join(", ");
    fields.latency.value = defaults.latency;
  }
  await refresh();
  $("#level").hidden = microphone?.sessionId !== attachedId();
  const sessions = await get("v1/sessions");
  const items = syncChildren($("#sessions"), sessions.map(({ id }) => id), sessionItem);
  for (const { id, state, from, languages } of sessions) {
    const item = items.get(id);
    $("a", item).ariaCurrent = id === attachedId();
    showState($(".badge", item), state);
    setText($(".quiet", item), `${from} → ${Object.keys(languages).join(", ")}`);
    if (id === microphone?.sessionId && state !== "running") microphone.close();
  }
}

const poll = () => update().then(() => "", (error) => error.message).then((problem) => showIfAny($("#offline"), problem));

$("#new").addEventListener("change", showSource);
on($("#new"), "submit", async () => {
  if (fields.start.disabled) return;
  fields.start.disabled = true;
  await start().finally(() => Object.assign(fields.start, { disabled: false, textContent: "Start" }));
});
on($("#end"), "click", async () => {
  const id = attachedId();
  if (!confirm(`End session ${id}? It cannot be restarted.`)) return;
  if (microphone?.sessionId === id) microphone.close();
  else await request("POST", `${sessionPath(id)}/end`);
  await poll();
});
$("#problem button").addEventListener("click", () => showProblem(""));

addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files") || event.target.type === "file") return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
addEventListener("dragleave", () => document.body.classList.remove("dropping"));
addEventListener("drop", (event) => {
  document.body.classList.remove("dropping");
  if (!event.dataTransfer.files.length || event.target.type === "file") return;
  event.preventDefault();
  fields.source.value = "file";
  fields.file.files = event.dataTransfer.files;
  showSource();
  $("#new").requestSubmit();
});
addEventListener("hashchange", poll);
addEventListener("beforeunload", (event) => microphone?.sessionId && event.preventDefault());

showSource();
for (;;) {
  await poll();
  await sleep(POLL_MS);
}
