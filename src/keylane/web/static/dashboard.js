// Keeps the page current, and sends the buttons' requests. The server draws everything.
"use strict";

const REFRESH_MS = 2000;
const TIMEOUT_MS = 15000;
const POINTING_MS = 3000;
const PROOF = "keylane-proof";
const TYPED = "textarea, input:not([type=checkbox], [type=radio], [type=hidden])";

const outcome = document.getElementById("outcome");
const trouble = document.getElementById("trouble");
let pointedAt = -Infinity;
let updatedAt = new Date();
let outcomeTimer;

// Patching: only what differs is touched, so focus, typing and open details stay as they are.

const hasFocus = (node) => node.contains(document.activeElement);
const typedIn = (node) => [...node.querySelectorAll(TYPED)].filter((input) => input.value !== input.defaultValue);
const hasTyping = (node) => typedIn(node).length > 0;
const isGone = (node) => node.classList?.contains("gone");
const isKept = (node) => node.hasAttribute?.("data-keep");

// While the pointer moves over a list nothing in it shifts, or a click could hit the wrong button.
const isPointedAt = (list) => performance.now() - pointedAt < POINTING_MS && list.matches(":hover");

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
  } else if (!old.matches("input:not([type=hidden]), select, textarea, [data-source]")) {
    patchAttributes(old, fresh);
    patchChildren(old, fresh);
  }
}

function patchAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open" && name !== "aria-busy") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
}

function patchChildren(parent, fresh) {
  const steady = isPointedAt(parent);
  dropMissing(parent, fresh, steady);
  let place = parent.firstChild;
  for (const next of [...fresh.childNodes]) {
    while (place && isGone(place) && place.id !== next.id) place = place.nextSibling;
    const match = findMatch(place, next);
    if (match) {
      bringForward(match, place);
      patch(match, next);
      place = match.nextSibling;
    } else if (!(steady && isKept(next))) {
      parent.insertBefore(next, place);
    }
  }
  while (place) {
    const left = place;
    place = place.nextSibling;
    if (!isGone(left)) left.remove();
  }
}

// An item that the server no longer lists stays, dimmed, for as long as someone is busy with it.
function dropMissing(parent, fresh, steady) {
  const wanted = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...parent.children]) {
    if (!child.id || wanted.has(child.id)) continue;
    if (isKept(child) && (steady || hasFocus(child) || hasTyping(child))) child.classList.add("gone");
    else child.remove();
  }
}

function findMatch(place, next) {
  if (next.nodeType !== Node.ELEMENT_NODE) return place?.nodeType === next.nodeType ? place : null;
  for (let node = place; node; node = node.nextSibling) {
    if (node.nodeName !== next.nodeName || node.id !== next.id) continue;
    if (next.id || node.getAttribute("class") === next.getAttribute("class")) return node;
  }
  return null;
}

// Moving a node takes the focus from it, so when it has the focus the others move instead.
function bringForward(match, place) {
  if (match === place) return;
  if (!hasFocus(match)) return place.before(match);
  const between = [];
  for (let node = place; node !== match; node = node.nextSibling) between.push(node);
  match.after(...between);
}

// Refreshing: each element with a data-source is fetched apart. An empty one means this page.

const loading = new Set();
const failures = new Map();

async function refresh(part) {
  if (loading.has(part)) return;
  loading.add(part);
  try {
    const address = part.dataset.source || location.pathname + location.search;
    const response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const cause = page.getElementById("cause")?.textContent;
    if (response.status === 401) {
      failures.set(part, "You are signed out. Reload the page to sign in.");
    } else if (!response.ok && (part.id !== "page" || !document.getElementById("cause"))) {
      failures.set(part, cause ?? `Keylane answers ${response.status}.`);
    } else {
      patchChildren(part, page.getElementById(part.id));
      document.title = page.title || document.title;
      failures.delete(part);
    }
  } catch {
    failures.set(part, "Keylane does not answer.");
  } finally {
    loading.delete(part);
  }
  showTrouble();
}

function showTrouble() {
  const [cause] = failures.values();
  if (!cause) updatedAt = new Date();
  const text = cause ? `Not updated since ${updatedAt.toLocaleTimeString()}. ${cause}` : "";
  if (trouble.textContent !== text) trouble.textContent = text;
  trouble.hidden = !cause;
}

function refreshAll(selector = "[data-source]") {
  if (!document.hidden) document.querySelectorAll(selector).forEach(refresh);
}

// Acting.

function tell(text, failed) {
  clearTimeout(outcomeTimer);
  outcome.textContent = text;
  outcome.className = failed ? "failed" : "";
  outcomeTimer = setTimeout(() => (outcome.textContent = ""), failed ? 30000 : 6000);
}

// JSON goes as it was typed, so that its numbers keep every digit.
function bodyOf(input) {
  if (!input?.value.trim()) return undefined;
  return input.hasAttribute("data-json") ? input.value : JSON.stringify({ [input.name]: input.value });
}

// A checkbox gives true or false, or with a value of its own, a list of the values that are ticked.
function fieldsOf(form) {
  const fields = {};
  for (const input of form.querySelectorAll(":is(input, select, textarea)[name]:enabled")) {
    const { name, type, value, checked } = input;
    if (type === "checkbox" && !input.hasAttribute("value")) fields[name] = checked;
    else if (type === "checkbox") fields[name] = [...(fields[name] ?? []), ...(checked ? [value] : [])];
    else if (type === "radio" ? checked : value) fields[name] = type === "number" ? Number(value) : value;
  }
  return fields;
}

function requestBody(button) {
  const { body, send, sendFields } = button.dataset;
  if (sendFields === undefined) return body ?? bodyOf(send && button.parentElement.querySelector(`[name=${send}]`));
  return JSON.stringify({ ...JSON.parse(body ?? "{}"), ...fieldsOf(button.closest("form, [data-fields]")) });
}

function queryOf(input) {
  return input?.value.trim() ? `?${new URLSearchParams({ [input.name]: input.value })}` : "";
}

async function act(button) {
  const { address, method, send, confirm: question, done, then } = button.dataset;
  const group = button.parentElement;
  if (group.ariaBusy || (question && !confirm(question))) return;
  group.ariaBusy = "true";
  try {
    const response = await fetch(address + queryOf(send && group.querySelector("[data-query]")), {
      method: method ?? "POST",
      headers: { "content-type": "application/json", [PROOF]: localStorage.getItem(PROOF) ?? "" },
      body: requestBody(button),
    });
    // Someone else has decided it, so what was typed no longer holds the item on the page.
    if (response.ok || response.status === 409) {
      typedIn(group).forEach((input) => (input.value = input.defaultValue));
    }
    if (address === "/logout") localStorage.removeItem(PROOF);
    const answer = await response.json().catch(() => null);
    const failed = !response.ok || answer?.ok === false;
    if (then && (!failed || address === "/logout")) return location.assign(then);
    tell(response.ok ? (answer?.message ?? done) : answer.error, failed);
  } catch {
    tell("There was no answer, so this may or may not have taken effect.", true);
  } finally {
    group.ariaBusy = null;
  }
  refreshAll();
}

// Signing in leaves here the proof that acting needs. Unlike a cookie, no other origin gets it.
function keepProof() {
  if (!location.hash.startsWith("#proof=")) return;
  localStorage.setItem(PROOF, location.hash.slice("#proof=".length));
  history.replaceState(null, "", location.pathname + location.search);
}

keepProof();
document.addEventListener("click", (event) => {
  const button = event.target.closest("button[data-address]");
  if (button) event.preventDefault(); // it would submit a form around it
  if (button && event.detail < 2) act(button);
  if (event.target === outcome) outcome.textContent = "";
});
document.addEventListener("pointermove", () => (pointedAt = performance.now()));
document.addEventListener("visibilitychange", () => refreshAll());
refreshAll("[data-source]:not(#page)");
setInterval(() => refreshAll(), REFRESH_MS);
