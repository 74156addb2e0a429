// One language's card: its committed text, and its controls.

import { link, openSocket, request, sessionPath } from "./api.js";
import { $, clone, copy, languageName, on, setText, showState } from "./page.js";

const PAST_COMMITS = 1000;
const MAX_SENTENCES = 300;
const RECONNECT_MS = 1000;

export class LanguageCard {
  element = clone("#language");
  #text = $(".text", this.element);
  #sentence = null;
  #status;
  #socket;
  #timer;

  // `change(method, path)` calls the API and shows the result.
  constructor(status, lang, change) {
    this.lang = lang;
    this.path = `${sessionPath(status.id)}/languages/${lang}`;
    $("h3", this.element).textContent = languageName(lang);
    this.element.ariaLabel = languageName(lang);
    $("[role=log]", this.element).ariaLabel = `${languageName(lang)} text`;
    this.#text.lang = lang;
    const actions = {
      mute: () => change("POST", `${this.path}/${this.#status.languages[lang].muted ? "unmute" : "mute"}`),
      clear: () => change("POST", `${this.path}/clear`),
      remove: () => change("DELETE", this.path),
      overlay: () => copy("overlay link", link("overlay", { session: status.id, lang, token: this.#status.watch_token })),
      download: () => this.#download($("select", this.element).value),
    };
    for (const [name, action] of Object.entries(actions)) on($(`[data-do=${name}]`, this.element), "click", action);
    this.#follow(Math.max(0, status.languages[lang].seq - PAST_COMMITS));
  }

  show(status) {
    this.#status = status;
    const { muted, error, lag_ms: lagMs } = status.languages[this.lang];
    showState($(".badge", this.element), error ? "failed" : muted ? "muted" : "");
    setText($("[data-do=mute]", this.element), muted ? "Unmute" : "Mute");
    const lagKnown = lagMs && status.state === "running";
    setText($(".lag", this.element), lagKnown ? `lag ${(lagMs / 1000).toFixed(1)} s` : "");
  }

  close() {
    clearTimeout(this.#timer);
    this.#socket.onclose = null;
    this.#socket.close();
  }

  // A browser allows a host six event streams, and many more WebSockets.
  #follow(fromSeq) {
    this.#socket = openSocket(`${this.path}/ws`, { from_seq: fromSeq });
    this.#socket.onmessage = ({ data }) => {
      const commit = JSON.parse(data);
      fromSeq = commit.seq + 1;
      this.#add(commit);
      if (commit.last) this.close();
    };
    this.#socket.onclose = () => (this.#timer = setTimeout(() => this.#follow(fromSeq), RECONNECT_MS));
  }

  #add(commit) {
    const box = this.#text;
    const paragraph = () => box.appendChild(document.createElement("p"));
    if (commit.text) (this.#sentence ??= paragraph()).append(commit.text);
    const mark = commit.error || (commit.gap && "Some speech was skipped.") || (commit.clear && "Screen cleared.");
    if (mark) Object.assign(paragraph(), { textContent: mark, className: "mark", lang: "en" });
    if (mark || commit.final) this.#sentence = null;
    while (box.childElementCount > MAX_SENTENCES) box.firstChild.remove();
  }

  async #download(format) {
    const response = await request("GET", `${this.path}/transcript?format=${format}`);
    const href = URL.createObjectURL(await response.blob());
    const [, download] = response.headers.get("Content-Disposition").split('"');
    Object.assign(document.createElement("a"), { href, download }).click();
    URL.revokeObjectURL(href);
  }
}
