// The operator's view: each language's newest draft.

import { events, sessionPath } from "./api.js";
import { $, clone, languageName, sleep } from "./page.js";

const LEGEND = "Under each word is the source that it looked at. Dashed words are waiting: no subscriber sees them.";
const RECONNECT_MS = 2000;
const STARTS_WORD = /^[\s\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}]/u;
const REASONS = {
  frontier: "Waits: what comes next looks too close to the newest speech.",
  doubt: "Waits: what comes next is close to the newest speech, and the model is unsure of it.",
  disagreement: "Waits: the previous draft said something else.",
  hold: "Waits: the last words of a draft are held back.",
  loop: "Stopped: the draft repeats itself.",
  "end of draft": "Waits for more speech.",
  "sentence end": "The sentence is complete.",
};

export async function showDrafts(sessionId, signal) {
  $("#drafts").replaceChildren();
  while (!signal.aborted) {
    try {
      $("#drafts-note").textContent = LEGEND;
      for await (const draft of events(`${sessionPath(sessionId)}/drafts`, signal)) show(draft);
    } catch (error) {
      if (signal.aborted) return;
      $("#drafts-note").textContent = error.message;
      if (error.status < 500) return;
    }
    await sleep(RECONNECT_MS);
  }
}

// A model's tokens are pieces of words. Where a script has no spaces, each token stands alone.
function wordsOf(tokens) {
  const words = [];
  for (const { text, source_word: looked, committed } of tokens) {
    if (STARTS_WORD.test(text) || words.at(-1)?.committed !== committed) words.push({ text: "", looks: new Set(), committed });
    words.at(-1).text += text;
    if (text.trim()) words.at(-1).looks.add(looked);
  }
  return words.filter(({ text }) => text.trim());
}

function show({ lang, source, stop_reason: reason, tokens = [] }) {
  const view = clone("#draft");
  view.style.order = [...$("#languages").children].findIndex((card) => card.ariaLabel === languageName(lang));
  view.dataset.lang = $("ol", view).lang = lang;
  $("h3", view).textContent = languageName(lang);
  $(".source", view).textContent = source;
  $(".reason", view).textContent = REASONS[reason] ?? reason;
  for (const { text, looks, committed } of wordsOf(tokens)) {
    const looked = [...looks].join(" ").trim();
    const item = $("ol", view).appendChild(clone("#token"));
    item.classList.toggle("waiting", !committed);
    $(".word", item).textContent = text;
    $(".unseen", item).textContent = `${committed ? "committed" : "waiting"}${looked ? ", looked at" : ""}`;
    $(".look", item).textContent = looked;
  }
  const previous = $(`[data-lang="${CSS.escape(lang)}"]`, $("#drafts"));
  if (previous) previous.replaceWith(view);
  else $("#drafts").append(view);
}
