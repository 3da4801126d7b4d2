// Every page works without this file. It adds live updates and shortcuts.
"use strict";

const refreshEvery = 2000;
const refreshTimeout = 10000;

// The server renders the page again, and the part marked data-live is swapped.
// That keeps one renderer, whose escaping covers users' text.
async function refresh() {
  const live = document.querySelector("[data-live]");
  if (!live) return;
  if (!document.hidden) {
    let fresh = null;
    try {
      const response = await fetch(live.dataset.live, { signal: AbortSignal.timeout(refreshTimeout) });
      if (response.status === 401) return location.reload();
      fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById(live.id);
    } catch {
      // The notice below says so.
    }
    const hindrance = fresh ? whyHeld(live) : "The console is not answering. This page keeps trying.";
    const notice = document.getElementById("stale");
    notice.hidden = !hindrance;
    notice.querySelector("span").textContent = hindrance;
    if (!hindrance && !live.querySelector("[aria-busy], :active")) swap(live, fresh);
  }
  setTimeout(refresh, refreshEvery);
}

// whyHeld says what of the reader's a swap would take away, if anything.
function whyHeld(live) {
  const selection = getSelection();
  if (selection.toString().trim() && selection.containsNode(live, true)) return "Updates wait while text is selected.";
  const inUse = (field) => field === document.activeElement || field.value !== field.defaultValue;
  if ([...live.querySelectorAll("input:not([type=checkbox], [type=radio]), textarea")].some(inUse)) return "Updates wait while you fill in a field.";
  return "";
}

// swap keeps the keyboard's place, and whatever the reader has unfolded.
function swap(old, fresh) {
  const focused = old.contains(document.activeElement) ? twinOf(document.activeElement, old, fresh) : null;
  old.querySelectorAll("details[open] > summary").forEach((summary) => twinOf(summary, old, fresh)?.parentElement.toggleAttribute("open", true));
  old.replaceWith(fresh);
  focused?.focus({ preventScroll: true });
}

// twinOf finds the control in fresh that does what one in old does, if there is any.
// Rows come and go, so its position would not do: Enter could then act on another command.
function twinOf(control, old, fresh) {
  const purpose = purposeOf(control);
  const alike = (root) => [...root.querySelectorAll(control.localName)].filter((other) => purposeOf(other) === purpose);
  return alike(fresh)[alike(old).indexOf(control)];
}

// purposeOf says where a link leads, what a button submits, or what a summary unfolds.
function purposeOf(control) {
  if (control.matches("a")) return control.getAttribute("href");
  const { form, name, value, textContent } = control;
  const hidden = [...(form?.querySelectorAll("[type=hidden]") ?? [])].map((field) => [field.name, field.value]);
  return JSON.stringify([form?.getAttribute("action"), hidden, name, value, textContent, control.dataset.of]);
}

function moveAmongRows(step) {
  const rows = [...document.querySelectorAll("a.open, a.event")];
  const at = rows.indexOf(document.activeElement);
  rows[at < 0 ? 0 : at + step]?.focus();
}

let prefix = "";
document.addEventListener("keydown", (event) => {
  const { target, key } = event;
  if (target.matches("textarea") && key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    return target.form.querySelector("[data-dry-run]").click();
  }
  if (target.matches("input, textarea, select")) return key === "Escape" && target.blur();
  if (event.ctrlKey || event.metaKey || event.altKey) return;

  const control = [...document.querySelectorAll("[data-key]")].find((c) => c.dataset.key === prefix + key);
  prefix = key === "g" ? "g " : "";
  if (key === "j" || key === "k") return moveAmongRows(key === "j" ? 1 : -1);
  if (!control) return;
  event.preventDefault();
  if (control.matches("input, textarea")) control.focus();
  else control.click();
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post") return;
  if (form.hasAttribute("aria-busy")) event.preventDefault();
  form.setAttribute("aria-busy", "true");
});

// An edit takes the place of what the page offered or predicted for the text before it.
document.addEventListener("input", ({ target }) => {
  if (!target.matches("[data-edit]")) return;
  target.form.toggleAttribute("data-edited", true);
  target.form.querySelectorAll("[data-until-edit]").forEach((part) => (part.hidden = true));
  target.form.querySelectorAll("[data-after-edit]").forEach((part) => (part.hidden = false));
  target.form.querySelector("[data-sends-edit]")?.classList.add("primary");
});

addEventListener("beforeunload", (event) => {
  if (document.querySelector("form[data-edited]:not([aria-busy])")) event.preventDefault();
});

// Going back may restore a page as it was left, in the middle of a submission.
addEventListener("pageshow", () => document.querySelectorAll("[aria-busy]").forEach((form) => form.removeAttribute("aria-busy")));

const help = document.getElementById("help");
if (help) {
  help.hidden = false;
  help.addEventListener("click", () => document.getElementById("shortcuts").showModal());
}
setTimeout(refresh, refreshEvery);
