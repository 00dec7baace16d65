// Patching: only what differs is touched, so focus, typing and open details stay as they are.
// A change is made, measured, and taken back if it disturbed the pointer. Its parts are then
// tried one by one, so that all else stays current.

const OWN_ATTRIBUTES = ["open", "aria-busy", "tabindex"];
const TYPED = "textarea, input:not([type=checkbox], [type=radio], [type=hidden])";
const held = document.getElementById("held");
const parked = new Set();

const isElement = (node) => node.nodeType === Node.ELEMENT_NODE;
const isQuestion = (node) => isElement(node) && node.matches(".question");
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

// The questions within a card are a list too.
function changesList({ type, target, removedNodes }) {
  if (type !== "childList") return false;
  return target.matches(".cards, tbody") || [...removedNodes].some(isQuestion);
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
  kept = placesToKeep();
  isTrying = false;
  isHeld = false;
  outdated = new Set(); // items that still show old content, and so must get no new button

  // Says whether the change was kept. Within another, it stands or falls with that one.
  attempt(change) {
    if (this.isTrying) return change(), true;
    const { scrollX, scrollY } = window;
    const kept = this.kept?.filter(([button]) => button.isConnected).map(([button]) => [button, boxOf(button)]);
    changes.observe(document.body, EVERY_CHANGE);
    this.isTrying = true;
    change();
    this.isTrying = false;
    const made = changes.takeRecords();
    changes.disconnect();
    if (!made.length) return true;
    const shiftsList = kept && made.some(changesList) && kept.some(hasMoved);
    if (shiftsList) untidySince ??= Date.now();
    const isAllowed = !shiftsList && !made.some(this.offersTooSoon, this);
    if (isAllowed && (isAsBefore(this.pointed) || scrollsIntoPlace(this.pointed))) return true;
    made.reverse().forEach(takeBack);
    if (window.scrollX !== scrollX || window.scrollY !== scrollY) scrollTo(scrollX, scrollY);
    return false;
  }

  offersTooSoon({ target, addedNodes }) {
    return [...addedNodes].some((node) => buttonsIn(node).length && this.outdated.has(itemOf(target)));
  }

  change(within, change) {
    if (!this.attempt(change)) this.hold(within);
  }

  hold(within) {
    this.isHeld = true;
    if (itemOf(within)) this.outdated.add(itemOf(within));
  }

  patch(old, fresh) {
    if (old.isEqualNode(fresh)) return;
    if (!isElement(old)) return this.change(old.parentElement, () => (old.nodeValue = fresh.nodeValue));
    if (old.matches("input:not([type=hidden]), select, textarea")) return;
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
        this.add(next.cloneNode(true), parent, place);
        continue;
      }
      pending.delete(match);
      if (match !== place) this.change(parent, () => bringForward(match, place));
      this.patch(match, next);
    }
  }

  // A pointer that is not seen may never move aside, so a new item goes where there is room for it.
  add(node, parent, place) {
    if (this.attempt(() => parent.insertBefore(node, place))) return;
    this.hold(parent);
    if (!this.kept || !isElement(node) || !node.matches("[data-keep]")) return;
    if (this.attempt(() => parent.append(node)) || !node.matches(".card")) return;
    if (this.attempt(() => document.getElementById("main").append(node))) parked.add(node);
  }

  // A card that was put at the page's end is updated there, until it can go to its list.
  leaveParked(fresh) {
    for (const card of parked) {
      const twin = card.isConnected && fresh.querySelector(`#${CSS.escape(card.id)}`);
      const stays = this.kept || card === this.pointed.item || hasFocus(card) || typedIn(card).length;
      if (twin && stays) fresh.querySelector("#main").append(twin);
      else parked.delete(card);
    }
    this.isHeld = parked.size > 0;
  }

  // What the server no longer shows stays, dimmed and dead, while it is in use or in the way.
  retire(node) {
    const { item, control } = this.pointed;
    const isPointedAt = node.contains(item) || ((!this.isTrying || isQuestion(node)) && node.contains(control));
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

function update(page, fresh) {
  markActions(fresh);
  const update = new Update();
  update.leaveParked(fresh);
  notingShifts(() => update.wholeOrInParts(() => update.patchChildren(page, fresh)));
  held.hidden = !update.isHeld;
}
