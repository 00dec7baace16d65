// Keeps the page current, and sends the buttons' requests. The server draws everything.
"use strict";

const REFRESH_MS = 2000;
const TIMEOUT_MS = 15000;
const GAP = 12; // pixels
const PROOF = "keylane-proof";
const POINTER = "keylane-pointer";
const CONTROL = "a, button, input, select, textarea, summary";
const ITEM = "[data-keep], :is(.card, tr):has(button)";
const OWN_ATTRIBUTES = ["open", "aria-busy", "tabindex"];
const TYPED = "textarea, input:not([type=checkbox], [type=radio], [type=hidden])";

const outcome = document.getElementById("outcome");
const trouble = document.getElementById("trouble");
const held = document.getElementById("held");
let updatedAt = new Date();
let outcomeTimer;

// The pointer: where it rests, and whether a change has disturbed what lies there.

let pointer = JSON.parse(sessionStorage.getItem(POINTER)); // it rests there while a page loads
let actedOn = null;

function follow(event) {
  const hasLeft = event.type === "pointerout" && !event.relatedTarget;
  pointer = hasLeft || event.pointerType === "touch" ? null : { x: event.clientX, y: event.clientY };
}

const elementAt = (x, y) => document.elementsFromPoint(x, y).find((found) => !found.closest("#notices"));
const itemOf = (element) => element?.closest(ITEM) ?? null;
const boxOf = (element) => element?.getBoundingClientRect();

// The gap between two cards counts as one of them.
function pointedAt() {
  const [here, ...near] = pointer ? [0, GAP, -GAP].map((offset) => elementAt(pointer.x, pointer.y + offset)) : [];
  const control = here?.closest(CONTROL) ?? null;
  const item = [here, ...near].map(itemOf).find(Boolean) ?? null;
  return { item, itemBox: boxOf(item), control, controlBox: boxOf(control), href: control?.href };
}

// A control may vanish from under the pointer, but none may move, come or lead elsewhere.
function isAsBefore(was, slack = 0) {
  const now = pointedAt();
  const isStill = (a, b) => Math.abs(a.x - b.x) <= slack && Math.abs(a.y - b.y) <= slack;
  if (was.item && !(now.item === was.item && isStill(now.itemBox, was.itemBox))) return false;
  if (!now.control) return !was.control?.isConnected;
  return now.control === was.control && isStill(now.controlBox, was.controlBox) && now.href === was.href;
}

// What follows from one's own click may appear above it, if the page can scroll to make room.
function scrollsIntoPlace(was) {
  if (!was.item || was.item !== actedOn || !was.item.classList.contains("gone")) return false;
  scrollBy(0, boxOf(was.item).y - was.itemBox.y);
  return isAsBefore(was, 0.5); // it scrolls by whole pixels
}

// Patching: only what differs is touched, so focus, typing and open details stay as they are.
// A change is made, measured, and taken back if it disturbed the pointer. Its parts are then
// tried one by one, so that all else stays current.

const isElement = (node) => node.nodeType === Node.ELEMENT_NODE;
const hasFocus = (node) => node.contains(document.activeElement);
const typedIn = (node) => [...node.querySelectorAll(TYPED)].filter((input) => input.value !== input.defaultValue);
const buttonsIn = (node) => (!isElement(node) ? [] : node.matches("button") ? [node] : [...node.querySelectorAll("button")]);

const changes = new MutationObserver(() => {});
const EVERY_CHANGE = { subtree: true, childList: true, attributeOldValue: true, characterDataOldValue: true };

function takeBack({ type, target, attributeName, oldValue, addedNodes, removedNodes, nextSibling }) {
  if (type === "characterData") target.nodeValue = oldValue;
  else if (type === "attributes" && oldValue === null) target.removeAttribute(attributeName);
  else if (type === "attributes") target.setAttribute(attributeName, oldValue);
  addedNodes.forEach((node) => node.remove());
  removedNodes.forEach((node) => target.insertBefore(node, nextSibling));
}

// A button that would send something else is another button: it is never patched into that.
function markActions(root) {
  for (const button of root.querySelectorAll("button[data-address]")) {
    const { address, method, body, sendFields } = button.dataset;
    const hidden = sendFields === undefined ? [] : formOf(button).querySelectorAll("[type=hidden]");
    button.dataset.action = JSON.stringify([button.textContent, address, method, body, ...[...hidden].map((it) => it.value)]);
  }
}

function kindOf(element) {
  const classes = element.id || !element.childElementCount ? [] : [...element.classList].filter((name) => name !== "gone");
  return JSON.stringify([element.nodeName, element.id, classes, element.dataset.action]);
}

// Each of the fresh children, with the old child that stands for it, if there is one.
function pairs(parent, fresh) {
  const byKind = new Map();
  for (const child of parent.children) {
    const kind = kindOf(child);
    byKind.get(kind)?.push(child) ?? byKind.set(kind, [child]);
  }
  let following = parent.firstChild;
  return [...fresh.childNodes].map((next) => {
    const text = following?.nodeType === next.nodeType ? following : null;
    const match = isElement(next) ? byKind.get(kindOf(next))?.shift() : text;
    if (match) following = match.nextSibling;
    return [next, match];
  });
}

// Moving a node takes the focus from it, so when it has the focus the others move instead.
function bringForward(match, place) {
  if (!hasFocus(match)) return place.before(match);
  const between = [];
  for (let node = place; node !== match; node = node.nextSibling) between.push(node);
  match.after(...between);
}

// The keyboard keeps its place, on something that a key cannot press.
function disableButtons(node) {
  for (const button of buttonsIn(node)) {
    if (button.matches(":focus-visible")) {
      const place = itemOf(button) ?? button.parentElement;
      place.tabIndex = -1;
      place.focus({ preventScroll: true });
    }
    button.blur();
    button.disabled = true;
  }
}

class Update {
  pointed = pointedAt();
  isTrying = false;
  isHeld = false;
  outdated = new Set(); // items that still show old content, and so must get no new button

  // Says whether the change was kept. Within another, it stands or falls with that one.
  attempt(change) {
    if (this.isTrying) return change(), true;
    const { scrollX, scrollY } = window;
    changes.observe(document.body, EVERY_CHANGE);
    this.isTrying = true;
    change();
    this.isTrying = false;
    const made = changes.takeRecords();
    changes.disconnect();
    if (!made.length) return true;
    if (!made.some(this.offersTooSoon, this) && (isAsBefore(this.pointed) || scrollsIntoPlace(this.pointed))) return true;
    made.reverse().forEach(takeBack);
    if (window.scrollX !== scrollX || window.scrollY !== scrollY) scrollTo(scrollX, scrollY);
    return false;
  }

  offersTooSoon({ target, addedNodes }) {
    return [...addedNodes].some((node) => buttonsIn(node).length && this.outdated.has(itemOf(target)));
  }

  change(within, change) {
    if (this.attempt(change)) return;
    this.isHeld = true;
    if (itemOf(within)) this.outdated.add(itemOf(within));
  }

  patch(old, fresh) {
    if (old.isEqualNode(fresh)) return;
    if (!isElement(old)) return this.change(old.parentElement, () => (old.nodeValue = fresh.nodeValue));
    if (old.matches("input:not([type=hidden]), select, textarea, [data-source]")) return;
    this.wholeOrInParts(() => {
      this.change(old, () => patchAttributes(old, fresh));
      this.patchChildren(old, fresh);
    });
  }

  wholeOrInParts(change) {
    if (!this.attempt(change)) change();
  }

  patchChildren(parent, fresh) {
    const paired = pairs(parent, fresh);
    const pending = new Set(paired.map(([, match]) => match));
    [...parent.childNodes].filter((child) => !pending.has(child)).forEach(this.retire, this);
    let place = parent.firstChild;
    for (const [next, match] of paired) {
      while (place && !pending.has(place)) place = place.nextSibling;
      if (!match) {
        this.change(parent, () => parent.insertBefore(next.cloneNode(true), place));
        continue;
      }
      pending.delete(match);
      if (match !== place) this.change(parent, () => bringForward(match, place));
      this.patch(match, next);
    }
  }

  // What the server no longer shows stays, dimmed and dead, while it is in use or in the way.
  retire(node) {
    const { item, control } = this.pointed;
    const isPointedAt = node.contains(item) || (!this.isTrying && node.contains(control));
    const isInUse = isElement(node) && (isPointedAt || hasFocus(node) || typedIn(node).length);
    if (!isInUse && this.attempt(() => node.remove())) return;
    if (!isElement(node)) return;
    node.classList.add("gone");
    disableButtons(node);
  }
}

function patchAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && !OWN_ATTRIBUTES.includes(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
}

const waiting = new Set(); // the parts that have changes held back

function update(part, fresh) {
  markActions(fresh);
  const update = new Update();
  update.wholeOrInParts(() => update.patchChildren(part, fresh));
  if (update.isHeld) waiting.add(part);
  else waiting.delete(part);
  held.hidden = !waiting.size;
}

// Refreshing: each element with a data-source is fetched apart. An empty one means this page.

const loading = new Map(); // of each part, its latest request
const failures = new Map();

async function refresh(part) {
  if (loading.has(part)) return;
  const request = {};
  loading.set(part, request);
  try {
    const address = part.dataset.source || location.pathname + location.search;
    const response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (loading.get(part) !== request) return;
    const cause = page.getElementById("cause")?.textContent;
    if (response.status === 401) {
      failures.set(part, "You are signed out. Reload the page to sign in.");
    } else if (!response.ok && (part.id !== "page" || !document.getElementById("cause"))) {
      failures.set(part, cause ?? `Keylane answers ${response.status}.`);
    } else {
      update(part, page.getElementById(part.id));
      document.title = page.title || document.title;
      failures.delete(part);
    }
  } catch {
    failures.set(part, "Keylane does not answer.");
  } finally {
    if (loading.get(part) === request) loading.delete(part);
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

const formOf = (button) => button.closest("form, [data-fields]");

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
  return JSON.stringify({ ...JSON.parse(body ?? "{}"), ...fieldsOf(formOf(button)) });
}

function queryOf(input) {
  return input?.value.trim() ? `?${new URLSearchParams({ [input.name]: input.value })}` : "";
}

function questionOf(button) {
  const { send, confirm: question } = button.dataset;
  const input = send && button.parentElement.querySelector(`[name=${send}]`);
  return (input && !input.value.trim() && input.dataset.ifEmpty) || question;
}

async function ask(button) {
  const { address, method, send, repeat } = button.dataset;
  const target = address + queryOf(send && button.parentElement.querySelector("[data-query]"));
  const request = {
    method: method ?? "POST",
    headers: { "content-type": "application/json", [PROOF]: localStorage.getItem(PROOF) ?? "" },
    body: requestBody(button),
  };
  for (;;) {
    const response = await fetch(target, request);
    const answer = await response.json().catch(() => null);
    if (!(repeat !== undefined && response.ok && answer?.more)) return [response, answer];
  }
}

async function act(button) {
  const { address, done, then } = button.dataset;
  const group = button.parentElement;
  const question = questionOf(button);
  if (group.ariaBusy || (question && !confirm(question))) return;
  group.ariaBusy = "true";
  try {
    const [response, answer] = await ask(button);
    const failed = !response.ok || answer?.ok === false;
    if (address === "/logout" && (response.ok || response.status === 401)) {
      localStorage.removeItem(PROOF);
      return location.assign(then);
    }
    if (then && !failed) return location.assign(then.replace("{id}", answer?.id));
    if (response.ok || response.status === 409) settle(group);
    tell(response.ok ? (answer?.message ?? done) : answer.error, failed);
  } catch {
    tell("There was no answer, so this may or may not have taken effect.", true);
  } finally {
    group.ariaBusy = null;
  }
  refreshAll();
}

// Until a page that is fetched from now on offers them again, the item's buttons are dead.
function settle(group) {
  typedIn(group).forEach((input) => (input.value = input.defaultValue));
  actedOn = itemOf(group) ?? group;
  disableButtons(actedOn);
  loading.clear();
}

// Signing in leaves here the proof that acting needs. Unlike a cookie, no other origin gets it.
function keepProof() {
  if (!location.hash.startsWith("#proof=")) return;
  localStorage.setItem(PROOF, location.hash.slice("#proof=".length));
  history.replaceState(null, "", location.pathname + location.search);
}

keepProof();
markActions(document);
document.addEventListener("click", (event) => {
  const button = event.target.closest("button[data-address]");
  if (button) event.preventDefault(); // it would submit a form around it
  if (button && event.detail < 2) act(button);
  if (event.target === outcome) outcome.textContent = "";
});
for (const type of ["pointermove", "pointerover", "pointerout", "pointerdown"]) addEventListener(type, follow, true);
addEventListener("pagehide", () => sessionStorage.setItem(POINTER, JSON.stringify(pointer)));
document.addEventListener("visibilitychange", () => refreshAll());
refreshAll("[data-source]:not(#page)");
setInterval(() => refreshAll(), REFRESH_MS);
