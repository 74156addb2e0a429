// The session that the console is attached to, which the page's #fragment names.

import { get, link, request, sessionPath } from "./api.js";
import { LanguageCard } from "./language.js";
import { showDrafts } from "./operator.js";
import { $, clone, copy, languageName, notify, on, setText, showIfAny, showProblem, showState, syncChildren } from "./page.js";

const cards = new Map();
let status = null;
let drafts = null;
let newestRefresh = 0;

export const attachedId = () => location.hash.slice(1);
const path = (rest) => `${sessionPath(status.id)}/${rest}`;

export async function refresh() {
  const turn = ++newestRefresh;
  try {
    const fresh = attachedId() ? await get(sessionPath(attachedId())) : null;
    if (turn === newestRefresh) show(fresh);
  } catch (error) {
    if (!(error.status < 500)) throw error;
    if (turn !== newestRefresh) return;
    showProblem(error.message);
    location.hash = "";
  }
}

async function change(method, path, body) {
  await request(method, path, body);
  await refresh();
}

function show(fresh) {
  const another = fresh?.id !== status?.id;
  status = fresh;
  for (const [lang, card] of cards) {
    if (!another && lang in status.languages) continue;
    card.close();
    card.element.remove();
    cards.delete(lang);
    $(`#drafts [data-lang="${lang}"]`)?.remove();
  }
  if (another || status?.state !== "running") watchDrafts();
  if (another) $("#drafts").replaceChildren();
  $("#welcome").hidden = Boolean(status);
  $("#session").hidden = !status;
  if (!status) return;

  const seconds = Math.floor(status.audio_ms / 1000);
  const clock = `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
  $("#session").classList.toggle("over", status.state !== "running");
  setText($("#session-id"), status.id);
  showState($("#state"), status.state);
  setText($("#facts"), [languageName(status.from), status.feed, clock].filter(Boolean).join(" · "));
  showIfAny($("#trouble"), status.error || status.trouble || "");
  for (const lang of Object.keys(status.languages)) {
    if (!cards.has(lang)) {
      cards.set(lang, new LanguageCard(status, lang, change));
      $("#languages").append(cards.get(lang).element);
    }
    cards.get(lang).show(status);
  }
  for (const [name, item] of syncChildren($("#outputs"), Object.keys(status.outputs), outputItem)) {
    const { kind, trouble } = status.outputs[name];
    setText($(".badge", item), kind);
    setText($(".trouble", item), trouble ?? "");
    $("[data-do=copy]", item).hidden = kind !== "hls";
  }
}

function outputItem(name) {
  const item = clone("#output");
  $(".name", item).textContent = name;
  on($("[data-do=remove]", item), "click", () => change("DELETE", path(`outputs/${name}`)));
  on($("[data-do=copy]", item), "click", () =>
    copy("playlist link", link(path(`outputs/${name}/master.m3u8`), { token: status.watch_token })));
  return item;
}

function watchDrafts() {
  drafts?.abort();
  drafts = new AbortController();
  if (status?.state !== "running") setText($("#drafts-note"), "Drafts are shown only while a session runs.");
  else if ($("#operator").open) showDrafts(status.id, drafts.signal);
}

$("#operator").addEventListener("toggle", watchDrafts);

on($("#add-language"), "submit", async ({ target: form }) => {
  await change("PUT", path(`languages/${encodeURIComponent(form.elements.lang.value.trim())}`));
  form.reset();
});

on($("#add-hls"), "submit", async ({ target: form }) => {
  let name = "hls";
  for (let count = 2; name in status.outputs; count++) name = `hls-${count}`;
  const { playlist, delay } = form.elements;
  await change("PUT", path(`outputs/${name}`), { kind: "hls", playlist: playlist.value, delay_s: delay.valueAsNumber });
  form.reset();
});

for (const input of document.querySelectorAll("[data-upload]")) {
  on(input, "change", async () => {
    const [file] = input.files;
    input.value = ""; // So that the same file can be chosen again after an edit.
    if (!file) return;
    await change("PUT", path(input.dataset.upload), file);
    notify(`The ${input.dataset.upload} is now ${file.name}.`);
  });
}
