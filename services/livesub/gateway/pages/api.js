// The server's API. Paths are relative, so the console works under a proxy's prefix.

import { $ } from "./page.js";

const TOKEN_KEY = "livesub-token";
let asking = null;

const token = () => sessionStorage.getItem(TOKEN_KEY);

export const sessionPath = (id) => `v1/sessions/${encodeURIComponent(id)}`;

// Empty parameters are left out.
export function link(path, parameters = {}) {
  const url = new URL(path, document.baseURI);
  for (const [name, value] of Object.entries(parameters)) if (value) url.searchParams.set(name, value);
  return url.href;
}

export function openSocket(path, parameters = {}) {
  return new WebSocket(link(path, { ...parameters, token: token() }).replace(/^http/, "ws"));
}

// A Blob is sent as it is, and any other body as JSON.
export async function request(method, path, body, signal) {
  const isJson = body && !(body instanceof Blob);
  for (;;) {
    const used = token();
    const headers = {
      ...(isJson && { "Content-Type": "application/json" }),
      ...(used && { Authorization: `Bearer ${used}` }),
    };
    const response = await fetch(path, { method, headers, signal, body: isJson ? JSON.stringify(body) : body })
      .catch(() => Promise.reject(new Error("The server does not answer.")));
    if (response.ok) return response;
    const needsToken = response.status === 401 || response.headers.has("WWW-Authenticate");
    if (!needsToken) throw Object.assign(new Error(await explain(response)), { status: response.status });
    if (used === token()) await (asking ??= askForToken(used));
  }
}

export const get = async (path) => (await request("GET", path)).json();

// The data of server-sent events. An EventSource could neither send the token as a header nor read an error.
export async function* events(path, signal) {
  const response = await request("GET", path, undefined, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
  }
}

async function explain(response) {
  const { detail } = await response.json().catch(() => ({}));
  return typeof detail === "string" ? detail : `The server answered ${response.status}.`;
}

async function askForToken(refused) {
  const dialog = $("#sign-in");
  const field = $("input", dialog);
  $("p", dialog).textContent = refused ? "That token was refused." : "It is kept until you close this tab.";
  field.value = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  if (field.validity.valid) sessionStorage.setItem(TOKEN_KEY, field.value);
  asking = null;
}
