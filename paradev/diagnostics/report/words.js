// Numbers as a reader wants them. Times are in microseconds.

const rounded = (value) => String(Number(value.toPrecision(3)));

function duration(time) {
  if (time >= 120e6) return `${rounded(time / 60e6)} min`;
  if (time >= 0.9995e6) return `${rounded(time / 1e6)} s`;
  return time >= 999.5 ? `${rounded(time / 1e3)} ms` : `${rounded(time)} µs`;
}

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes) / 10));
  return bytes >= 1 ? `${rounded(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power]}` : "";
}

const percent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
