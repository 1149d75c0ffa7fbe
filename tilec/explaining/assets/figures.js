// The drawings of one launch: its schedule, its shared memory, and its place on the roofline.

const note = (...children) => html("p", { class: "note" }, ...children);
const percent = (share) => `${100 * share}%`;
const kibibytes = (bytes) => (bytes < 1024 ? `${bytes} B` : `${+(bytes / 1024).toFixed(1)} KiB`);

// A box that describes itself in `caption` when it is picked or has the focus.
function item(kind, label, detail, place, caption, style) {
  const describe = () => {
    caption.replaceChildren(`${detail}. `, placeLink(place) ?? "");
    code.select(keyOf(place));
  };
  const attributes = { class: `item ${kind}`, type: "button", title: detail, "aria-label": detail, "data-key": keyOf(place) };
  return html("button", { ...attributes, tabindex: -1, style, onfocus: describe, onclick: describe }, label);
}

// A drawing is one stop for Tab, and the arrows move within it.
function withArrows(drawing) {
  const items = [...drawing.querySelectorAll(".item")];
  if (items.length) items[0].tabIndex = 0;
  drawing.addEventListener("keydown", (event) => {
    const move = { ArrowRight: 1, ArrowUp: 1, ArrowLeft: -1, ArrowDown: -1 }[event.key];
    if (!move) return;
    items[items.indexOf(document.activeElement) + move]?.focus();
    event.preventDefault();
  });
  return drawing;
}

const LANES = { load: "loads", wait: "waits", product: "tensor cores", arithmetic: "arithmetic", free: "frees", store: "stores" };

function drawRole(role, caption) {
  const lanes = Object.keys(LANES).filter((kind) => role.steps.some((step) => step.kind === kind));
  // Steps of a kind that overlap, as nested loops and MMAs in flight do, get a row each.
  const busyUntil = {};
  const levels = role.steps.map((step) => {
    const rows = (busyUntil[step.kind in LANES ? step.kind : "loop"] ??= []);
    const free = rows.findIndex((stop) => stop <= step.start), level = free < 0 ? rows.length : free;
    rows[level] = step.stop;
    return level;
  });
  const firstRow = { loop: 1, branch: 1 };
  let row = 1 + (busyUntil.loop?.length ?? 0);
  for (const kind of lanes) {
    firstRow[kind] = row;
    row += busyUntil[kind].length;
  }
  const names = lanes.map((kind) => html(
    "div", { class: "lane", style: { gridRow: `${firstRow[kind]} / span ${busyUntil[kind].length}` } }, LANES[kind],
  ));
  const steps = role.steps.map((step, i) => item(step.kind, step.label, step.detail, step.place, caption, {
    gridRow: firstRow[step.kind] + levels[i],
    gridColumn: `${step.start + 2} / ${step.stop + 2}`,
  }));
  const title = role.name === "all" ? `all ${role.threads} threads` : `${role.name}: ${role.threads} threads`;
  return html("div", { class: "role" }, html("h3", {}, title), withArrows(html("div", { class: "lanes" }, steps, names)));
}

function drawSchedule(launch) {
  const caption = note("Each role in program order, not to scale. An MMA lasts until the wait for it. Pick a step to see its line.");
  return [...launch.roles.map((role) => drawRole(role, caption)), caption];
}

function drawSharedMemory(launch) {
  if (!launch.buffers.length) return [note("This launch uses none.")];
  const total = launch.shared_bytes, role = launch.roles.at(-1);
  const end = Math.max(1, ...role.steps.map((step) => step.stop));
  const caption = note(`Addresses go up; the steps of ${role.name === "all" ? "the threads" : `the ${role.name}`} go right. A ring's stripes are its slots.`);
  const boxes = launch.buffers.filter((buffer) => buffer.kind !== "tensor memory").map((buffer) => {
    const contents = buffer.kind === "staging" ? "staging" : `${buffer.slots > 1 ? `${buffer.slots} × ` : ""}${buffer.contents}`;
    const label = `${buffer.name}: ${contents}`;
    const detail = `${label}, ${kibibytes(buffer.bytes)} at offset ${buffer.offset}`;
    return item(buffer.kind, buffer.bytes / total > 0.06 ? label : "", detail, buffer.place, caption, {
      left: percent(buffer.start / end),
      width: percent((buffer.stop - buffer.start) / end),
      bottom: percent(buffer.offset / total),
      height: percent(buffer.bytes / total),
      backgroundSize: `100% ${percent(1 / buffer.slots)}`,
    });
  });
  const ticks = [0, 0.5, 1].map((share) => html("span", { class: "tick", style: { bottom: percent(share) } }, kibibytes(share * total)));
  return [withArrows(html("div", { class: "memory" }, boxes, ticks)), caption];
}

function drawRoofline(chosen) {
  if (!chosen.work) return [note("This launch does not run at these sizes.")];
  const bandwidth = data.facts.card.most_bytes_per_second, peak = chosen.work.most_operations_per_second;
  const intensityOf = ({ work }) => (work?.memory_bytes ? work.operations / work.memory_bytes : 0);
  const ridge = peak / bandwidth, intensity = intensityOf(chosen);
  const least = Math.floor(Math.log10(Math.min(ridge / 100, intensity || Infinity)));
  const most = Math.ceil(Math.log10(Math.max(ridge * 10, intensity * 2)));
  const [left, right, top, bottom] = [46, 470, 22, 180];
  const [low, high] = [Math.log10(10 ** least * bandwidth), Math.log10(peak * 1.5)];
  const x = (value) => left + ((Math.log10(value) - least) / (most - least)) * (right - left);
  const y = (rate) => bottom - ((Math.log10(rate) - low) / (high - low)) * (bottom - top);
  const roof = (value) => y(Math.min(peak, value * bandwidth));
  const powers = (from, to) => Array.from({ length: to - from + 1 }, (_, i) => +`1e${from + i}`);
  const text = (words, at, more = {}) => svg("text", { x: at[0], y: at[1], ...more }, String(words));
  const [middle, end] = [{ "text-anchor": "middle" }, { "text-anchor": "end" }];
  const grid = [
    ...powers(least, most).flatMap((value) => [
      svg("line", { class: "grid", x1: x(value), x2: x(value), y1: top, y2: bottom }),
      text(value, [x(value), bottom + 14], middle),
    ]),
    ...powers(Math.ceil(low) - 12, Math.floor(high) - 12).flatMap((tera) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(tera * 1e12), y2: y(tera * 1e12) }),
      text(tera, [left - 6, y(tera * 1e12) + 4], end),
    ]),
  ];
  const shown = intensity || 10 ** least;
  const labelAt = roof(shown) > bottom - 24 ? [x(shown) + 40, roof(shown) - 4] : [x(shown) + 2, roof(shown) + 21];
  const label = intensity ? `${+intensity.toPrecision(3)} FLOP/B` : "no GEMM";
  const summary = (chosen.work.bound ? `Bound by ${chosen.work.bound}. ` : "") +
    `The roof rises at ${Math.round(bandwidth / 1e9)} GB/s to ` +
    `${Math.round(peak / 1e12)} TFLOP/s, from ${Math.round(ridge)} FLOP/B on. These are limits, not measurements.`;
  return [
    svg(
      "svg", { viewBox: "0 0 490 214", role: "img", "aria-label": summary }, grid,
      text("TFLOP/s", [0, 11]),
      text("GEMM operations for each byte of memory", [(left + right) / 2, 210], middle),
      svg("polyline", { class: "roof", points: [10 ** least, ridge, 10 ** most].map((value) => `${x(value)},${roof(value)}`).join(" ") }),
      svg("circle", { class: "chosen", cx: x(shown), cy: roof(shown), r: 6 }),
      text(label, labelAt, { class: "chosen", ...(shown > 2 * ridge ? middle : {}) }),
    ),
    note(summary),
  ];
}
