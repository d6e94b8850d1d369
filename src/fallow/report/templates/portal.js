// Keeps the part with the id "live" fresh. When its stage changes, as when a job ends, the whole page is loaded again.
(() => {
  const RELOAD_MS = 300e3, QUIET_MS = 60e3;
  let live = document.getElementById("live"), touched = 0, isPaused = false;
  if (!live) return;
  const loaded = Date.now(), everyMs = 1000 * live.dataset.every, address = live.dataset.from || location.href;
  for (const kind of ["pointerdown", "keydown", "wheel"]) addEventListener(kind, () => touched = Date.now(), {passive: true});
  const said = document.createElement("p");
  Object.assign(said, {className: "banner", hidden: true, role: "alert"});
  live.before(said);

  function showPause() {
    for (const button of live.querySelectorAll("[data-pause]")) Object.assign(button, {hidden: false, textContent: isPaused ? "Resume" : "Pause"});
  }
  addEventListener("click", event => {
    if (!event.target.matches("[data-pause]")) return;
    isPaused = !isPaused;
    showPause();
    refresh();
  });

  function replace(fresh) {
    const controls = part => [...part.querySelectorAll("a, button, summary")];
    const focused = live.contains(document.activeElement) && document.activeElement, place = controls(live).indexOf(focused);
    live.querySelectorAll("details").forEach((old, nth) => fresh.querySelectorAll("details")[nth]?.toggleAttribute("open", old.open));
    live.replaceWith(live = fresh);
    showPause();
    if (!focused) return;
    const link = focused.getAttribute("href"), now = controls(live), alike = control => control?.getAttribute("href") === link;
    (alike(now[place]) ? now[place] : now.find(alike) ?? now[place])?.focus({preventScroll: true});
  }

  async function refresh() {
    if (isPaused || document.hidden) return;
    try {
      const reply = await fetch(address, {signal: AbortSignal.timeout(30e3)});
      if (!reply.ok) throw new Error(reply.status === 401 ? "you are signed out" : `the portal answered ${reply.status}`);
      const fresh = new DOMParser().parseFromString(await reply.text(), "text/html").getElementById("live");
      // A running job's findings and charts follow the store, and are loaded again while nobody works with them.
      const isDue = live.dataset.from && live.dataset.stage && Date.now() - loaded > RELOAD_MS && Date.now() - touched > QUIET_MS;
      if (!fresh || fresh.dataset.stage !== live.dataset.stage || isDue) return location.reload();
      replace(document.adoptNode(fresh));
      said.hidden = true;
    } catch (error) {
      said.textContent = `This is out of date: ${error instanceof TypeError ? "the portal cannot be reached" : error.message}.`;
      said.hidden = false;
      live.classList.add("is-stale");
    }
  }

  showPause();
  document.addEventListener("visibilitychange", refresh);
  (function again() { setTimeout(() => refresh().then(again), everyMs); })();
})();
