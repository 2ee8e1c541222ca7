// The timelines that led to this node's, with their forks, and where each slot stands on them.

import { colourOf, find, show, svg } from "./dom.js";
import { furthestFirst } from "./panels.js";
import { behindText, offset } from "./words.js";

const LANES_MAX = 6;
const SLOTS_MAX = 12;
const NAME_CHARACTERS_MAX = 20;
const [WIDTH_MIN, LEFT, RIGHT, TOP, LANE_HEIGHT, ROW_HEIGHT, BEND] = [760, 170, 120, 26, 38, 24, 28];
/** A shorter timeline is drawn as if it were this long, so that a few bytes do not look like much. */
const LANE_BYTES_MIN = 2 ** 20;
/** The current timeline is as wide as this many of the others. */
const CURRENT_SHARE = 2;

/**
 * @typedef {{timeline: number, start: number, end: number, label: string}} Span
 * @typedef {Span & {left: number, right: number, y: number}} Lane
 */

/**
 * @param {NodeReport} report
 * @param {number} width
 * @returns {Lane[]} the last few timelines
 */
function lanesOf({ forks, timeline, log }, width) {
  const ends = [
    ...forks.map(({ parent, position }) => ({ timeline: parent, position, label: `forked at ${position}` })),
    { timeline, position: log.flushed, label: log.flushed },
  ];
  const spans = ends.map(({ timeline, position, label }, index) => {
    const start = index > 0 ? offset(ends[index - 1].position) : 0;
    return { timeline, start, end: offset(position), label };
  });
  const shown = spans.slice(-LANES_MAX);
  const share = (width - LEFT - RIGHT) / (shown.length - 1 + CURRENT_SHARE);
  return shown.map((span, index) => ({
    ...span,
    left: LEFT + index * share + (index > 0 ? BEND : 0),
    right: index === shown.length - 1 ? width - RIGHT : LEFT + (index + 1) * share,
    y: TOP + index * LANE_HEIGHT,
  }));
}

/**
 * By the logarithm of the way left to go, so that a kilobyte of lag shows beside a gigabyte.
 * @param {Lane} lane
 * @param {number} position
 * @returns {number}
 */
function place({ start, end, left, right }, position) {
  /** @type {(from: number) => number} */
  const distance = (from) => Math.log1p(Math.max(0, end - from) / 1024);
  return right - (right - left) * Math.min(1, distance(position) / distance(Math.min(start, end - LANE_BYTES_MIN)));
}

/** @type {(y: number, name: string) => Element} */
const rowName = (y, name) => {
  const short = name.length > NAME_CHARACTERS_MAX ? `${name.slice(0, NAME_CHARACTERS_MAX - 1)}…` : name;
  return svg("text", { class: "name", x: 0, y: y + 4 }, short, svg("title", {}, name));
};

/**
 * @param {Lane} lane
 * @param {number} index
 * @param {Lane[]} lanes
 * @returns {Element}
 */
function drawLane({ timeline, label, left, right, y }, index, lanes) {
  const [parent, isCurrent] = [lanes[index - 1], index === lanes.length - 1];
  const middle = left - BEND / 2;
  const bend = parent && `M${parent.right} ${parent.y}C${middle} ${parent.y} ${middle} ${y} ${left} ${y}`;
  const where = isCurrent ? { x: right + 14, y: y + 4 } : { x: right, y: y - 11 };
  return svg(
    "g",
    { class: isCurrent ? "timeline c0" : "timeline plain" },
    rowName(y, `Timeline ${timeline}`),
    svg("path", { class: "lane", d: `${bend ?? `M${left} ${y}`}H${right}` }),
    svg("circle", { cx: right, cy: y, r: 6.5 }),
    svg("text", { class: "position", "text-anchor": isCurrent ? "start" : "middle", ...where }, label),
  );
}

/**
 * A slot's row: a bar for the log that it has yet to read, and a line up to its place.
 * @param {Slot} slot
 * @param {number} y
 * @param {Lane[]} lanes
 * @returns {Element}
 */
function drawSlot({ name, position, timeline, lag }, y, lanes) {
  const lane = lanes.find((each) => each.timeline === timeline) ?? lanes[0];
  const [x, end] = [place(lane, offset(position ?? "0/0")), lanes[lanes.length - 1].right];
  return svg(
    "g",
    { class: `slot ${colourOf(name)}` },
    svg("title", {}, `${name} is at ${position}, on timeline ${timeline}`),
    rowName(y, name),
    svg("path", { class: "rule", d: `M${LEFT} ${y}H${end}` }),
    svg("path", { class: "guide", d: `M${x} ${lane.y}V${y}` }),
    svg("path", { class: "backlog", d: `M${x} ${y}H${end}` }),
    svg("circle", { cx: x, cy: lane.y, r: 5 }),
    svg("circle", { cx: x, cy: y, r: 5.5 }),
    svg("text", { x: end + 14, y: y + 4 }, lag && behindText(lag)),
  );
}

/**
 * @param {NodeReport} report
 * @returns {void}
 */
export function showTimelines(report) {
  const width = Math.max(WIDTH_MIN, find("#timelines").clientWidth);
  const lanes = lanesOf(report, width);
  const placed = report.slots.filter(({ position }) => position !== null);
  const shown = new Set(placed.toSorted(furthestFirst).slice(0, SLOTS_MAX));
  const firstRow = TOP + lanes.length * LANE_HEIGHT - 4;
  const slots = placed
    .filter((slot) => shown.has(slot))
    .map((slot, index) => drawSlot(slot, firstRow + index * ROW_HEIGHT, lanes));
  const height = firstRow + slots.length * ROW_HEIGHT - 10;
  const label = `Timeline ${report.timeline} and its forks, with the place of each slot`;
  // The newest first, so that each fork is drawn over the line that leaves it.
  const drawn = lanes.map(drawLane).reverse();
  show("#timelines", svg("svg", { width, height, role: "img", "aria-label": label }, ...drawn, ...slots));
}
