// What the console's parts share. Text reaches the page only as text nodes.

const NOTICE_MS = 3000;
const names = new Intl.DisplayNames(["en"], { type: "language" });
let noticeTimer;

export const $ = (selector, within = document) => within.querySelector(selector);
export const clone = (template) => $(template).content.firstElementChild.cloneNode(true);
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const languageName = (code) => names.of(code);

// Leaves unchanged text alone, so that a screen reader does not repeat it.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function showIfAny(element, text) {
  setText(element, text);
  element.hidden = !text;
}

export function showState(badge, state) {
  showIfAny(badge, state);
  badge.dataset.state = state;
}

export function showProblem(message) {
  $("#problem").hidden = !message;
  $("#problem span").textContent = message;
}

export function notify(message) {
  $("#notice").textContent = message;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => $("#notice").replaceChildren(), NOTICE_MS);
}

// Runs `action` at each event, and shows its failure.
export function on(element, type, action) {
  element.addEventListener(type, async (event) => {
    event.preventDefault();
    showProblem("");
    try {
      await action(event);
    } catch (error) {
      showProblem(error.message);
    }
  });
}

// One child for each key. Those that stay are not rebuilt, so they keep the focus.
export function syncChildren(parent, keys, create) {
  const children = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const wanted = new Set(keys);
  for (const [key, child] of children) {
    if (wanted.has(key)) continue;
    child.remove();
    children.delete(key);
  }
  for (const key of keys.filter((key) => !children.has(key))) {
    children.set(key, parent.appendChild(create(key)));
    children.get(key).dataset.key = key;
  }
  return children;
}

export async function copy(what, url) {
  try {
    await navigator.clipboard.writeText(url);
    notify(`Copied the ${what}.`);
  } catch {
    prompt(`Copy the ${what}:`, url); // Only HTTPS and localhost have the clipboard.
  }
}
