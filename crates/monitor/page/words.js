// Sizes, times and positions, worded as src/words.rs words them.

/**
 * @param {number} bytes
 * @returns {string}
 */
export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  const amount = bytes / 1024 ** power;
  return `${amount.toFixed(power > 0 && amount < 10 ? 1 : 0)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/**
 * @param {number} seconds
 * @returns {string}
 */
export function duration(seconds) {
  if (seconds > 0 && seconds < 1) return `${Math.max(1, Math.round(seconds * 1000))} ms`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  if (seconds < 172_800) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86_400)} days`;
}

/** @type {(lag: Lag) => string} */
export const lagText = ({ bytes, seconds }) => (seconds ? `${size(bytes)}, ${duration(seconds)}` : size(bytes));

/**
 * A reader that lacks no commit has caught up, though the log may have other records after its place.
 * @type {(lag: Lag) => string}
 */
export const behindText = (lag) => (lag.seconds === 0 ? "caught up" : lagText(lag));

/** @type {(address: Address) => string} */
export const addressText = ({ host, port }) => (host.includes(":") ? `[${host}]:${port}` : `${host}:${port}`);

/**
 * @param {string} position such as 16/B374D848
 * @returns {number}
 */
export function offset(position) {
  const [high, low] = position.split("/");
  return parseInt(high, 16) * 2 ** 32 + parseInt(low, 16);
}
