// The parts of the page that are text.

import { faint, find, html, pill, show } from "./dom.js";
import { addressText, behindText, duration, lagText, size } from "./words.js";

/** The page stays quick with a thousand consumers, by showing those that are furthest behind. */
const ROWS_MAX = 50;
const VERDICT_TONES = { nothing: "good", nothing_yet: "info", commits: "warn", no_standby: "plain", unknown: "plain" };
const HELD = { log: "holds old log", clean_up: "holds clean-up", release: "holds release" };

/** @type {(a: {lag: Lag | null}, b: {lag: Lag | null}) => number} */
export const furthestFirst = (a, b) => (b.lag?.bytes ?? Number.MAX_VALUE) - (a.lag?.bytes ?? Number.MAX_VALUE);

/**
 * @template {{lag: Lag | null}} T
 * @param {T[]} all
 * @returns {[T[], string]} those to show, in their own order, and a word about the rest
 */
function few(all) {
  const kept = new Set(all.toSorted(furthestFirst).slice(0, ROWS_MAX));
  const rest = all.length - kept.size;
  return [all.filter((each) => kept.has(each)), rest > 0 ? `${rest} more are in status.json.` : ""];
}

/**
 * A link to another node's page. What this node calls loopback is the machine that this page is from.
 * @param {Address} address
 * @returns {Element}
 */
function link(address) {
  const url = new URL("/", location.origin);
  if (!/^(localhost|::1|127\.[\d.]+)$/.test(address.host)) {
    url.hostname = address.host.includes(":") ? `[${address.host}]` : address.host;
  }
  url.port = String(address.port);
  return html("a", { href: url.href }, addressText(address));
}

/**
 * @param {Group} group
 * @returns {Element[]} a line for each member, and one for the last election
 */
function members({ members, last_election: election }) {
  const lines = members.map(({ name, address, primary, voter, healthy }) =>
    html(
      "p",
      { class: "member" },
      pill(primary ? "good" : "info", primary ? "primary" : "standby"),
      html("b", { title: name }, name),
      link(address),
      !voter && pill("plain", "no vote yet"),
      healthy === false && pill("bad", "away"),
    ),
  );
  if (election) {
    const time = new Date(election.time * 1000).toLocaleString();
    lines.push(html("p", {}, faint(`${election.winner} won timeline ${election.timeline} at ${time}: ${election.cause}.`)));
  }
  return lines;
}

/**
 * @param {NodeReport} report
 * @returns {Element[]} a line for its history and one for its archive, if it has them
 */
function past({ time, history, archive }) {
  const lines = [];
  if (history) {
    const since = new Date(history.oldest_time * 1000).toLocaleString();
    const extent = faint(`${size(history.bytes)} of log, from ${history.oldest}`);
    lines.push(html("p", { class: "member" }, pill("info", "history"), `Slots can go back to ${since}`, extent));
  }
  if (archive) {
    const backup = archive.newest_backup_time;
    const facts = [
      archive.lag && behindText(archive.lag),
      backup === null ? "no backup yet" : `newest backup ${duration(Math.max(0, time - backup))} old`,
    ];
    const state = archive.failure ? pill("bad", "archive failing") : pill("good", "archive");
    const rest = faint(facts.filter(Boolean).join(", "));
    lines.push(html("p", { class: "member" }, state, `Archived up to ${archive.archived}`, rest));
  }
  return lines;
}

/**
 * @param {Sender} sender
 * @returns {Element}
 */
function downstream({ kind, name, address, state, sync_state, slot, lag }) {
  const isStandby = kind === "standby";
  return html(
    "div",
    { class: "node" },
    pill(isStandby ? "info" : "plain", kind.replace("_", " ")),
    html("b", { title: name }, name),
    address && (isStandby ? link(address) : faint(address.host)),
    slot !== null && faint(`slot ${slot}`),
    sync_state !== "async" && pill(sync_state === "potential" ? "plain" : "good", sync_state),
    state !== "streaming" && kind !== "backup" && pill("warn", state),
    html("span", {}, lag && behindText(lag)),
  );
}

/**
 * @param {Relay} relay
 * @returns {Element[]} its lag, and the tables whose copies cannot be read
 */
function relayLines({ lag, held_bytes, tables }) {
  const unreadable = tables.filter(({ reason }) => reason !== null);
  const facts = [
    lag && behindText(lag),
    held_bytes !== null && `keeps ${size(held_bytes)} on the source`,
    `${tables.length - unreadable.length} of ${tables.length} tables current`,
  ];
  const lines = unreadable.slice(0, ROWS_MAX).map(({ schema, name, state, reason }) => {
    const table = html("b", { title: name }, `${schema}.${name}`);
    return html("p", {}, pill(state === "failing" ? "bad" : "warn", state), table, faint(reason ?? ""));
  });
  return [html("p", {}, faint(facts.filter(Boolean).join(", "))), ...lines];
}

/**
 * @param {NodeReport} report
 * @returns {Element[]} what feeds this node, and the line from it
 */
function upstream({ upstream, subscriptions }) {
  const lines = subscriptions.flatMap(({ name, enabled, streaming, relay }) => {
    const state = streaming ? "streaming" : enabled ? "not streaming" : "disabled";
    const line = html("p", {}, pill("plain", "subscription"), html("b", { title: name }, name), faint(state));
    return relay ? [line, ...relayLines(relay)] : [line];
  });
  const sources = upstream?.servers.map((server) => html("p", {}, pill("plain", "upstream"), link(server))) ?? lines;
  if (sources.length === 0) return [];
  const isBroken = upstream?.streaming === false;
  return [
    html("div", { class: "node" }, ...sources, isBroken && html("p", {}, pill("bad", "not streaming"))),
    html("div", { class: isBroken ? "link broken" : "link" }),
  ];
}

/**
 * @param {NodeReport} report
 * @returns {void}
 */
function showTopology(report) {
  const [senders, rest] = few(report.senders);
  const standbysFirst = senders.toSorted((a, b) => Number(b.kind === "standby") - Number(a.kind === "standby"));
  const below = standbysFirst.map((sender) => html("li", {}, downstream(sender)));
  const remark = senders.length === 0 ? "Nothing streams from this node." : rest;
  const self = html(
    "div",
    { class: "node self" },
    html("p", {}, pill("info", report.role), html("b", {}, report.name || location.host)),
    html("p", {}, faint(`timeline ${report.timeline}, at ${report.log.applied}`)),
    report.upstream?.paused === true && html("p", {}, pill("warn", "replay paused")),
  );
  const list = html("ul", {}, ...below, remark !== "" && html("li", {}, faint(remark)));
  show("#topology", ...upstream(report), self, html("div", { class: "link" }), list);
}

/**
 * @param {Slot} slot
 * @returns {Element}
 */
function slotRow({ name, kind, database, reader, idle_seconds, lag, retained_bytes, invalidation_reason }) {
  const idle = faint(`unused here for ${duration(idle_seconds ?? 0)}`);
  const use = reader === null ? idle : html("span", { class: "dot good" }, reader || "in use");
  const state = invalidation_reason === null ? use : pill("bad", `invalid: ${invalidation_reason}`);
  const cells = [name, kind, database, lag && lagText(lag), size(retained_bytes), state];
  return html("tr", { title: name }, ...cells.map((cell) => html("td", {}, cell)));
}

/**
 * @param {NodeReport} report
 * @returns {void}
 */
function showSlots(report) {
  const [slots, rest] = few(report.slots);
  const headings = ["Slot", "Kind", "Database", "Lag", "Retains", "Reader"].map((text) => html("th", {}, text));
  const table = html("table", {}, html("tr", {}, ...headings), ...slots.map(slotRow));
  show("#slots", slots.length > 0 ? table : faint("This node has no slots."), faint(rest));
}

/** @type {(tone: string, label: string, ...body: Element[]) => Element} */
const notice = (tone, label, ...body) =>
  html("div", { class: `notice ${tone}` }, html("b", {}, label), html("div", {}, ...body));

/**
 * @param {NodeReport} report
 * @returns {void}
 */
export function showPanels(report) {
  find("#group").hidden = !report.group;
  show("#members", ...(report.group ? members(report.group) : []));
  find("#past").hidden = !report.history && !report.archive;
  show("#history", ...past(report));
  const { name, role, failover } = report;
  const mark = report.concerns.some(({ level }) => level === "warning") ? "(!) " : "";
  document.title = `${mark}${name || location.host}, ${role} · Wakeline`;
  const sessions = `${report.connections} session${report.connections === 1 ? "" : "s"}`;
  const facts = faint(`up ${duration(report.time - report.started)} · ${sessions}`);
  show("#identity", html("span", {}, name || location.host), pill("info", role), facts);
  show("#version", report.version);
  show("#failover", notice(VERDICT_TONES[failover.loss], "Failover", html("p", {}, failover.summary)));

  const concerns = report.concerns.slice(0, ROWS_MAX).map(({ level, holds, problem, advice }) => {
    const [tone, label] = level === "warning" ? ["warn", "Warning"] : ["plain", "Note"];
    const what = html("p", {}, problem, ...holds.map((held) => pill(tone, HELD[held])));
    return notice(tone, label, what, html("p", { class: "faint" }, advice));
  });
  show("#concerns", ...concerns);
  showTopology(report);
  showSlots(report);

  const events = report.events.map(({ time, kind, text }) => {
    const when = faint(` ${new Date(time * 1000).toLocaleString()}`);
    return html("li", {}, html("p", {}, pill(kind === "conflict" ? "warn" : "bad", kind), when), text);
  });
  show("#events", events.length > 0 ? html("ul", {}, ...events) : faint("None since the server started."));
}
