// Keeps the page current, and sends the buttons' requests. The server draws everything.

const REFRESH_MS = 2000;
const TIMEOUT_MS = 15000;
const PROOF = "keylane-proof";

const outcome = document.getElementById("outcome");
const trouble = document.getElementById("trouble");
let updatedAt = new Date();
let outcomeTimer;

// Refreshing.

let loading = null; // the request whose answer is awaited

async function refresh() {
  const page = document.querySelector("#page[data-live]");
  if (loading || !page || document.hidden) return;
  const request = (loading = {});
  try {
    const response = await fetch(location.pathname + location.search, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    if (loading !== request) return;
    if (response.status === 401) {
      showTrouble("You are signed out. Reload the page to sign in.");
    } else if (!response.ok && !document.getElementById("cause")) {
      showTrouble(fresh.getElementById("cause")?.textContent ?? `Keylane answers ${response.status}.`);
      if (response.status === 404) disableButtons(document.getElementById("main"));
    } else {
      update(page, fresh.getElementById("page"));
      document.title = fresh.title || document.title;
      showTrouble(null);
    }
  } catch {
    showTrouble("Keylane does not answer.");
  } finally {
    if (loading === request) loading = null;
  }
}

function showTrouble(cause) {
  if (!cause) updatedAt = new Date();
  const text = cause ? `Not updated since ${updatedAt.toLocaleTimeString()}. ${cause}` : "";
  if (trouble.textContent !== text) trouble.textContent = text;
  trouble.hidden = !cause;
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

const asQuery = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value));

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

// Whether the form that chose what the button acts on now says something else.
function isOutOfStep(button) {
  const form = document.getElementById(button.closest("[data-follows]")?.dataset.follows);
  const differs = (select) => select.value !== (select.querySelector("[selected]") ?? select.options[0]).value;
  return form && (typedIn(form).length || [...form.querySelectorAll("select")].some(differs));
}

async function act(button) {
  if (isOutOfStep(button)) return tell("Nothing was done: the form above was changed. Submit it first.", true);
  const { address, done, then } = button.dataset;
  const group = button.parentElement;
  const question = questionOf(button);
  if (group.ariaBusy || (question && !confirm(question))) return;
  const sent = then?.includes("{fields}") && fieldsOf(formOf(button));
  group.ariaBusy = "true";
  try {
    const [response, answer] = await ask(button);
    const failed = !response.ok || answer?.ok === false;
    if (address === "/logout" && (response.ok || response.status === 401)) {
      localStorage.removeItem(PROOF);
      return location.assign(then);
    }
    if (then && !failed) return location.assign(then.replace("{id}", answer?.id).replace("{fields}", () => asQuery(sent)));
    if (response.ok || response.status === 409) settle(group);
    tell(response.ok ? (answer?.message ?? done) : answer.error, failed);
  } catch {
    tell("There was no answer, so this may or may not have taken effect.", true);
  } finally {
    group.ariaBusy = null;
  }
  refresh();
}

// Until a page that is fetched from now on offers them again, the item's buttons are dead.
function settle(group) {
  typedIn(group).forEach((input) => (input.value = input.defaultValue));
  actedOn = itemOf(group) ?? group;
  disableButtons(actedOn);
  loading = null;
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
  if (button && cameUnseen(button, event)) tell("Nothing was done: the page changed under the pointer. Look again.", true);
  else if (button && event.detail < 2) act(button);
  if (event.target === outcome) outcome.textContent = "";
});
document.addEventListener("visibilitychange", refresh);
setInterval(refresh, REFRESH_MS);
