// Asks for the node's report once a second while the page can be seen, and draws it.

import { find, html, show } from "./dom.js";
import { showPanels } from "./panels.js";
import { record, showPlots } from "./plots.js";
import { showTimelines } from "./timelines.js";

const INTERVAL_MS = 1000;
const PATIENCE_MS = 5000;

/** @type {NodeReport | null} */
let latest = null;

/** @returns {void} */
function draw() {
  if (latest) {
    // First, since the pictures take their widths from the page.
    find("main").hidden = false;
    showPanels(latest);
    showPlots(latest);
    showTimelines(latest);
  }
}

/** @returns {Promise<NodeReport>} */
async function ask() {
  // Not relative to the page's own address, which fetch refuses if that names a user.
  const url = new URL("status.json", location.origin + location.pathname);
  const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => {
    throw new Error("the server does not answer");
  });
  if (!response.ok) {
    throw new Error((await response.text()).trim());
  }
  return response.json();
}

/** @returns {Promise<void>} */
async function refresh() {
  let trouble = "";
  try {
    latest = await ask();
    record(latest);
    draw();
  } catch (error) {
    const since = latest ? ` since ${new Date(latest.time * 1000).toLocaleTimeString()}` : "";
    trouble = `Out of date${since}: ${error instanceof Error ? error.message : String(error)}`;
  }
  find("main").classList.toggle("stale", trouble !== "");
  show("#pulse", html("span", { class: trouble ? "dot bad" : "dot good faint" }, trouble || "live"));
}

addEventListener("resize", draw);
for (;;) {
  if (!document.hidden) {
    await refresh();
  }
  await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
}
