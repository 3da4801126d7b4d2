// Showing another version loads the timeline again. This keeps the reader's place in it.
"use strict";

{
  const key = "settle-timeline-scroll";
  const kept = sessionStorage.getItem(key);
  sessionStorage.removeItem(key);
  if (kept !== null) addEventListener("load", () => scrollTo(0, Number(kept)));
  document.querySelector("#state form")?.addEventListener("submit", () => sessionStorage.setItem(key, scrollY));
}
