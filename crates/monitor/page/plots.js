// Throughput and lag over time. The server keeps no history: this is what the page has seen.

import { colourOf, faint, find, html, show, svg } from "./dom.js";
import { furthestFirst } from "./panels.js";
import { addressText, duration, offset, size } from "./words.js";

const SECONDS_KEPT = 300;
const SECONDS_SHOWN_MIN = 30;
/** A longer time between samples, as when the tab was hidden, breaks the line. */
const GAP_SECONDS = 10;
const SERIES_MAX = 5;
const [HEIGHT, LEFT, TOP, BOTTOM] = [132, 64, 8, 20];

/** @type {(bytes: number) => number} */
const roundBytes = (bytes) => 2 ** Math.ceil(Math.log2(Math.max(1024, bytes)));
/** @type {(seconds: number) => number} */
const roundSeconds = (seconds) =>
  [0.1, 0.4, 1, 2, 4, 10, 30, 60, 240, 600, 1800, 3600].find((top) => top >= seconds) ??
  Math.ceil(seconds / 14_400) * 14_400;

/**
 * @typedef {{key: string, name: string, colour: string, lag: Lag | null}} Reader
 * @typedef {{time: number, flushed: number, applied: number, lags: Map<string, Lag | null>}} Sample
 * @typedef {{name: string, colour: string, points: [number, number | null][]}} Series
 */

/** @type {Sample[]} */
let samples = [];
let serverId = "";

/**
 * Replay, the standbys, and the other slots that are in use. One that is not would dwarf them all.
 * @param {NodeReport} report
 * @returns {Reader[]}
 */
function readers({ upstream, senders, slots }) {
  const standbys = senders.filter(({ kind }) => kind === "standby");
  const taken = new Set(standbys.map(({ slot }) => slot));
  const named = [
    ...standbys.map(({ name, address, slot, lag }) => {
      const where = address ? addressText(address) : name;
      return { key: slot ?? where, name: name === "walreceiver" ? where : name, lag };
    }),
    ...slots
      .filter(({ name, reader }) => reader !== null && !taken.has(name))
      .map(({ name, lag }) => ({ key: name, name, lag })),
  ];
  const own = upstream ? [{ key: "", name: "replay here", colour: "c0", lag: upstream.lag }] : [];
  return [...own, ...named.map((reader) => ({ ...reader, colour: colourOf(reader.key) }))];
}

/**
 * @param {NodeReport} report
 * @returns {void}
 */
export function record(report) {
  const { id, time, log } = report;
  const lags = new Map(readers(report).map(({ key, lag }) => [key, lag]));
  samples = id === serverId ? samples.filter((old) => old.time > time - SECONDS_KEPT && old.time < time) : [];
  samples.push({ time, flushed: offset(log.flushed), applied: offset(log.applied), lags });
  serverId = id;
}

/**
 * @param {Series["points"]} points
 * @returns {[number, number][][]} the stretches without a gap
 */
function stretches(points) {
  /** @type {[number, number][][]} */
  const all = [[]];
  points.forEach(([time, value], index) => {
    if (value === null || (index > 0 && time - points[index - 1][0] > GAP_SECONDS)) all.push([]);
    if (value !== null) all[all.length - 1].push([time, value]);
  });
  return all.filter((stretch) => stretch.length > 0);
}

/**
 * @param {string} selector
 * @param {Series[]} all
 * @param {(highest: number) => number} roundUp gives the top of the axis
 * @param {(value: number) => string} format
 * @returns {void}
 */
function plot(selector, all, roundUp, format) {
  const [width, now] = [find(selector).clientWidth, samples[samples.length - 1].time];
  const span = Math.max(SECONDS_SHOWN_MIN, now - samples[0].time);
  const top = roundUp(Math.max(0, ...all.flatMap(({ points }) => points.map(([, value]) => value ?? 0))));
  /** @type {(time: number) => number} */
  const x = (time) => width - 2 - ((now - time) / span) * (width - 2 - LEFT);
  /** @type {(value: number) => number} */
  const y = (value) => HEIGHT - BOTTOM - (value / top) * (HEIGHT - BOTTOM - TOP);

  const axes = [0, top / 2, top].flatMap((value) => [
    svg("path", { class: "rule", d: `M${LEFT} ${y(value)}H${width}` }),
    svg("text", { x: LEFT - 8, y: y(value) + 4, "text-anchor": "end" }, format(value)),
  ]);
  const lines = all.flatMap(({ colour, points }) =>
    stretches(points).flatMap((stretch) => {
      const d = `M${stretch.map(([time, value]) => `${x(time).toFixed(1)} ${y(value).toFixed(1)}`).join("L")}`;
      const area = `${d}V${y(0)}H${x(stretch[0][0])}Z`;
      return [svg("path", { class: `area ${colour}`, d: area }), svg("path", { class: `series ${colour}`, d })];
    }),
  );
  const legend = all.map(({ name, colour, points }) => {
    const value = points.at(-1)?.[1] ?? null;
    return html("li", { class: `dot ${colour}` }, name, faint(value === null ? "" : format(value)));
  });
  const picture = svg(
    "svg",
    { width, height: HEIGHT, "aria-hidden": "true" },
    ...axes,
    svg("text", { x: LEFT, y: HEIGHT - 3 }, `${duration(span)} ago`),
    svg("text", { x: width, y: HEIGHT - 3, "text-anchor": "end" }, "now"),
    ...lines,
  );
  show(selector, picture, html("ul", { class: "legend" }, ...legend));
}

/**
 * @param {NodeReport} report the last that was recorded
 * @returns {void}
 */
export function showPlots(report) {
  /** @type {(name: string, colour: string, field: "flushed" | "applied") => Series} */
  const rate = (name, colour, field) => ({
    name,
    colour,
    points: samples.slice(1).map((sample, index) => {
      const before = samples[index];
      return [sample.time, Math.max(0, sample[field] - before[field]) / (sample.time - before.time)];
    }),
  });
  const rates = report.upstream
    ? [rate("received", "plain", "flushed"), rate("replayed", "c0", "applied")]
    : [rate("written", "c0", "flushed")];
  plot("#throughput", rates, roundBytes, (bytes) => `${size(bytes)}/s`);

  const all = readers(report);
  const shown = new Set(all.toSorted(furthestFirst).slice(0, SERIES_MAX));
  /** @type {(field: keyof Lag) => Series[]} */
  const lags = (field) =>
    all
      .filter((reader) => shown.has(reader))
      .map(({ key, name, colour }) => ({
        name,
        colour,
        points: samples.map((sample) => [sample.time, sample.lags.get(key)?.[field] ?? null]),
      }));
  plot("#lag-bytes", lags("bytes"), roundBytes, size);
  plot("#lag-seconds", lags("seconds"), roundSeconds, duration);
}
