// The pointer: where it rests, and whether a change has disturbed what lies there.

const GAP = 12; // pixels
const POINTER = "keylane-pointer";
const CONTROL = "a, button, input, select, textarea, summary";
const ITEM = "[data-keep], :is(.card, tr):has(button)";

let pointer = JSON.parse(sessionStorage.getItem(POINTER)); // it rests there while a page loads
let actedOn = null;

function follow(event) {
  const hasLeft = event.type === "pointerout" && !event.relatedTarget;
  pointer = hasLeft || event.pointerType === "touch" ? null : { x: event.clientX, y: event.clientY };
  if (event.pointerType !== "touch") sight(pointer);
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

for (const type of ["pointermove", "pointerover", "pointerout", "pointerdown"]) addEventListener(type, follow, true);
addEventListener("pagehide", () => sessionStorage.setItem(POINTER, JSON.stringify(pointer)));
