// A pointer that the page has not seen, as in a new tab or after signing in, may rest on any button.
// So lists keep their buttons in place. Where a control has given way all the same, a click is refused.

const TIDY_MS = 15 * 60 * 1000; // or a wall monitor would fill up with settled cards
const TRAVEL = 40; // pixels, after which the pointer has been aimed anew
const NUDGE = 4;

let isSeen = false;
let firstSeenAt = null;
let untidySince = null;
let scrolledTo = null;
const vacated = new Map(); // by place: its box, and the action of the one button that has had it

function sight(point) {
  isSeen = true;
  if (!point) return void (firstSeenAt = null);
  firstSeenAt ??= point;
  if (Math.hypot(point.x - firstSeenAt.x, point.y - firstSeenAt.y) > TRAVEL) vacated.clear();
}

function visiblePlaces(selector) {
  const all = [...document.querySelectorAll(selector)].map((control) => [control, boxOf(control)]);
  return all.filter(([, box]) => box.height && box.bottom > 0 && box.top < innerHeight);
}

function hasMoved([control, box]) {
  const now = boxOf(control);
  return !control.isConnected || Math.abs(now.x - box.x) > 1 || Math.abs(now.y - box.y) > 1;
}

// The buttons that no change to a list may move now, or null if lists are free.
function placesToKeep() {
  const isDue = untidySince !== null && Date.now() - untidySince > TIDY_MS;
  if (!isSeen && !isDue && matchMedia("(any-hover: hover)").matches) return visiblePlaces(":is([data-keep], .question) button");
  untidySince = null;
  return null;
}

// Whoever scrolls has moved the page, and knows it.
function forgetIfScrolled() {
  if (scrollY !== scrolledTo) vacated.clear();
}

function notingShifts(change) {
  forgetIfScrolled();
  const before = firstSeenAt ? [] : visiblePlaces(CONTROL);
  change();
  for (const [control, box] of before.filter(hasMoved)) {
    const place = [box.x, box.y, box.width, box.height].map(Math.round).join();
    const { action } = control.dataset;
    vacated.set(place, { box, action: !vacated.has(place) || vacated.get(place).action === action ? action : null });
  }
  scrolledTo = scrollY;
}

function cameUnseen(button, click) {
  if (!click.detail || click.pointerType === "touch") return false; // no detail: the keyboard's
  forgetIfScrolled();
  const { x, y } = firstSeenAt ?? click;
  const had = (box) => x > box.left - NUDGE && x < box.right + NUDGE && y > box.top - NUDGE && y < box.bottom + NUDGE;
  const came = [...vacated.values()].some(({ box, action }) => action !== button.dataset.action && had(box));
  vacated.clear();
  return came;
}

// Behind another tab, it moves unseen.
document.addEventListener("visibilitychange", () => {
  if (document.hidden) [isSeen, firstSeenAt] = [false, null];
});
