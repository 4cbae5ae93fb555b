// Fills in the page. Words from the trace only ever become text nodes.

const summary = JSON.parse(document.getElementById("summary").textContent);
const totalOf = ({ compute, waiting, transfer }) => compute + waiting + transfer;
const sumOf = (items, value) => items.reduce((sum, item) => sum + value(item), 0);

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function addRow(table, className, ...cells) {
  const row = element("tr", className, ...cells.map((cell) => element("td", "", ...[cell].flat())));
  return document.querySelector(`#${table} tbody`).appendChild(row);
}

function showFacts() {
  const { title, ranks, steps, stepTime, events, start, end, relaunches } = summary;
  document.title = `paradev report: ${title}`;
  document.getElementById("title").textContent = title;
  document.getElementById("cut-short").hidden = !summary.isCutShort;
  document.getElementById("facts").textContent = [
    `${counted(ranks.length, "rank")} on ${counted(new Set(ranks.flatMap(({ hosts }) => hosts)).size, "host")}`,
    duration(end - start),
    steps && `${counted(steps, "step")}, median ${duration(stepTime)}`,
    relaunches.restarted && counted(relaunches.restarted, "restart"),
    relaunches.resized && counted(relaunches.resized, "resize"),
    counted(events, "event"),
  ].filter(Boolean).join("  ·  ");
}

function showVerdict() {
  const { ranks } = summary, slow = ranks.find(({ rank }) => rank === summary.straggler);
  const [heading, text] = document.getElementById("verdict").children;
  if (slow) {
    const others = ranks.filter((other) => other !== slow);
    heading.parentNode.classList.add("slow");
    heading.textContent = `Rank ${slow.rank} is the straggler`;
    text.textContent =
      `The other ranks spent ${percent(slow.caused, sumOf(others, totalOf))} of their time waiting for it, ` +
      `${duration(slow.caused / others.length)} each. It ran on ${slow.hosts.join(" and ")}, and computed for ` +
      `${percent(slow.compute, totalOf(slow))} of its time against their ` +
      `${percent(sumOf(others, (r) => r.compute), sumOf(others, totalOf))}.`;
  } else {
    const share = (part) => percent(sumOf(ranks, (r) => r[part]), sumOf(ranks, totalOf));
    heading.textContent = "No single rank holds the others up";
    text.textContent = `The ranks spent ${share("compute")} of their time in compute, ` +
      `${share("waiting")} waiting and ${share("transfer")} in transfer.`;
  }
}

function showRanks() {
  const parts = ["compute", "waiting", "transfer"];
  for (const found of summary.ranks) {
    const split = element("div", "split", ...parts.map((part) => element("span", part)));
    parts.forEach((part, i) => { split.children[i].style.flex = `${found[part]} 0 0`; });
    const shares = parts.map((part) => percent(found[part], totalOf(found)));
    const style = found.rank === summary.straggler ? "straggler" : "";
    addRow("ranks", style, String(found.rank), split, ...shares, duration(found.caused)).title = found.hosts.join(", ");
  }
}

function showCosts() {
  for (const { name, data, calls, nbytes, time, waiting } of summary.costs) {
    const what = [name, " ", element("small", "", data)];
    addRow("costs", "", what, calls.toLocaleString("en"), size(nbytes), duration(time), percent(waiting, time));
  }
}

function showOverheads() {
  const names = { "safe point": "safe points", redistribution: "redistributions", replay: "replayed steps" };
  for (const { name, times, median, total, last } of summary.overheads) {
    const what = element("span", `dot ${colourOf(name)}`, names[name]);
    const share = `${rounded((100 * total) / (sumOf(summary.ranks, totalOf) || 1))}%`;
    addRow("overheads", "", what, times.toLocaleString("en"), duration(median), share, last < 0 ? "" : `step ${last}`);
  }
  for (const part of document.querySelectorAll(".protection")) part.hidden = !summary.overheads.length;
}

function showIncidents(timeline) {
  for (const { time, category, title, text, who, duration: length } of summary.incidents) {
    const what = element("span", `dot ${markColour(category, title)}`, length ? `${title} in ${duration(length)}` : title);
    addRow("incidents", "link", duration(time - summary.start), who, what, text).onclick = () => {
      const reach = Math.max(2 * length, 3 * summary.stepTime) || (summary.end - summary.start) / 20;
      timeline.show(time - reach, time + reach);
      timeline.frame.scrollIntoView({ block: "nearest" });
    };
  }
  if (summary.moreIncidents) addRow("incidents", "", "", "", "", `and ${summary.moreIncidents} more`);
  if (!summary.incidents.length) addRow("incidents", "", "None.");
}

async function unpackColumns() {
  const text = atob(document.getElementById("columns").textContent), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}

showFacts();
showVerdict();
showRanks();
showCosts();
showOverheads();
showIncidents(new Timeline(summary, await unpackColumns()));
document.body.dataset.ready = performance.now();
