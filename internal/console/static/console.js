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
    document.getElementById("stale").hidden = fresh !== null;
    if (fresh && getSelection().isCollapsed && !live.querySelector("[aria-busy], :active")) swap(live, fresh);
  }
  setTimeout(refresh, refreshEvery);
}

// swap keeps the keyboard's place, and whatever the reader has unfolded.
function swap(old, fresh) {
  const all = (root, selector) => [...root.querySelectorAll(selector)];
  const controls = "a, button, summary";
  const focused = all(old, controls).indexOf(document.activeElement);
  all(old, "details").forEach((details, i) => all(fresh, "details")[i]?.toggleAttribute("open", details.open));
  old.replaceWith(fresh);
  all(fresh, controls)[focused]?.focus({ preventScroll: true });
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

// Going back may restore a page as it was left, in the middle of a submission.
addEventListener("pageshow", () => document.querySelectorAll("[aria-busy]").forEach((form) => form.removeAttribute("aria-busy")));

const help = document.getElementById("help");
if (help) {
  help.hidden = false;
  help.addEventListener("click", () => document.getElementById("shortcuts").showModal());
}
setTimeout(refresh, refreshEvery);
