"use strict";
// Whatever comes from a report enters the page as text, never as markup.

const PAGE_ROWS = 100;
const MAX_OUTPUTS = 8; // in a row of the table; a foreach kernel has hundreds
const MAX_OPS = 6;
const SVG = "http://www.w3.org/2000/svg";
const FILTERS = {
  all: () => true,
  failed: (kernel) => kernel.failed,
  undecided: (kernel) => kernel.undecided,
  skipped: (kernel) => kernel.skipped,
  nan: (kernel) => kernel.first_nan,
  ill: (kernel) => kernel.ill_conditioned_ops.length,
};

const total = (key) => (kernel) => kernel.outputs.reduce((sum, output) => sum + output[key], 0);
// What a column sorts by, where that is no field of the kernel.
const SORT_KEYS = {
  error: (kernel) => kernel.error ?? -1,
  dtype: (kernel) => kernel.outputs[0]?.dtype ?? "",
  range: (kernel) => kernel.outputs.reduce((most, output) => Math.max(most, -output.min, output.max), 0),
  nan: total("nan"),
  inf: total("inf"),
  zeros: total("zeros"),
};
const ASCENDING_FIRST = ["number", "name", "dtype"];

const count = (value) => value.toLocaleString("en-US");
const stateOf = (kernel) => (kernel.failed ? "failed" : kernel.undecided ? "undecided" : kernel.passed ? "passed" : "skipped");

function figure(value) {
  if (value === null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e6)) return value.toExponential(1);
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(3)));
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function nameCell(kernel, run) {
  const name = element(kernel.fault === null ? "span" : "a", `name ${stateOf(kernel)}`, element("code", "", kernel.name));
  name.title = `${kernel.id} in ${kernel.graph}`;
  if (kernel.fault !== null) name.href = `#${run}-failure-${kernel.fault + 1}`;
  const ops = kernel.ops.slice(-MAX_OPS).map((op) => op.replace(/^aten\.|\.default$/g, ""));
  const about = [kernel.short_source, (kernel.ops.length > MAX_OPS ? "… " : "") + ops.join(", ")];
  const notes = Object.entries(kernel.skip_reasons).map(([why, times]) => `Skipped ${count(times)}: ${why}`);
  if (kernel.ill_conditioned_ops.length) notes.push(`Ill-conditioned: ${kernel.ill_conditioned_ops.join(", ")}`);
  if (kernel.first_nan) notes.push(`First NaN: ${kernel.first_nan}`);
  const lines = notes.map((note) => element("div", "warning", note));
  const details = element("div", "muted", about.filter(Boolean).join(" · "));
  details.title = kernel.source ?? "";
  return element("td", "", name, details, ...lines);
}

function outputCells(kernel) {
  const outputs = kernel.outputs.slice(0, MAX_OUTPUTS);
  const column = (className, line) => element("td", className, ...outputs.map((o) => element("div", ...line(o))));
  const share = (part) => element("span", "none", ` ${part < 0.01 ? "<1" : Math.floor(100 * part)}%`);
  const tally = (key, className) =>
    column("n", (o) => (o[key] ? [className, count(o[key]), share(o[key] / o.elements)] : ["none", "0"]));
  const cells = [
    column("", (o) => ["", `${o.dtype} [${o.shape}]`]),
    column("n", (o) => ["", o.min === null ? "–" : `${figure(o.min)} … ${figure(o.max)}`]),
    tally("nan", "nan"),
    tally("inf", ""),
    tally("zeros", ""),
  ];
  const more = kernel.outputs.length - outputs.length;
  if (more) cells[0].append(element("div", "none", `and ${more} more in report.json`));
  const elements = outputs.map((o) => count(o.elements)).join("; ");
  if (outputs.length) for (const cell of cells) cell.title = `Of ${elements} elements in ${kernel.measured} measured launch(es)`;
  return cells;
}

function row(kernel, run) {
  const counts = ["passed", "failed", "skipped"].map((key) => element("td", `n ${kernel[key] ? key : ""}`, count(kernel[key])));
  const error = element("td", "n", figure(kernel.error));
  return element("tr", "", element("td", "n", kernel.number), nameCell(kernel, run), ...counts, error, ...outputCells(kernel));
}

// Returns a function that brings one kernel's row into view.
function buildTable(section, kernels) {
  const [search, show, body, position, previous, next] =
    ["input", ".show", "tbody", ".pager output", ".previous", ".next"].map((s) => section.querySelector(s));
  const headers = section.querySelectorAll("th");
  let [listed, sortedBy, sign] = [kernels, "number", 1];

  function turnTo(start) {
    const page = listed.slice(start, start + PAGE_ROWS);
    body.replaceChildren(...page.map((kernel) => row(kernel, section.closest("article").id)));
    position.value = page.length ? `${count(start + 1)} to ${count(start + page.length)} of ${count(listed.length)}` : "No kernels";
    previous.disabled = start === 0;
    next.disabled = start + PAGE_ROWS >= listed.length;
    previous.hidden = next.hidden = listed.length <= PAGE_ROWS;
    previous.onclick = () => turnTo(start - PAGE_ROWS);
    next.onclick = () => turnTo(start + PAGE_ROWS);
  }

  function select() {
    const words = search.value.toLowerCase().split(/\s+/);
    const text = (k) => [k.name, k.id, k.graph, k.source, ...k.ops, ...k.outputs.map((o) => o.dtype)].join(" ").toLowerCase();
    listed = kernels.filter((k) => FILTERS[show.value](k) && words.every((word) => text(k).includes(word)));
    const key = SORT_KEYS[sortedBy] ?? ((kernel) => kernel[sortedBy]);
    listed.sort((a, b) => sign * ((key(a) > key(b)) - (key(a) < key(b))));
    for (const header of headers) {
      header.ariaSort = header.dataset.key !== sortedBy ? "none" : sign > 0 ? "ascending" : "descending";
    }
    turnTo(0);
  }

  for (const control of [search, show]) control.addEventListener("input", select);
  for (const header of headers) {
    header.onclick = () => {
      const key = header.dataset.key;
      [sortedBy, sign] = [key, key === sortedBy ? -sign : ASCENDING_FIRST.includes(key) ? 1 : -1];
      select();
    };
  }
  select();
  return (kernel) => {
    [search.value, show.value, sortedBy, sign] = ["", "all", "number", 1];
    select();
    const place = (kernel.number - 1) % PAGE_ROWS;
    turnTo(kernel.number - 1 - place);
    body.rows[place].className = "chosen";
    body.rows[place].scrollIntoView({ block: "center" });
  };
}

// A logarithmic axis, with a lane below it for exact results and one for kernels with no figure.
function drawPlot(svg, kernels, reveal) {
  const { width, height } = svg.getBoundingClientRect();
  const [left, top, exactLane, blankLane] = [84, 10, height - 44, height - 26];
  const powers = kernels.filter((k) => k.error > 0).map((k) => Math.log10(k.error));
  const low = Math.floor(powers.reduce((a, b) => Math.min(a, b), -7));
  const high = Math.ceil(powers.reduce((a, b) => Math.max(a, b), 0));
  const x = (number) => left + ((number - 0.5) / kernels.length) * (width - left - 8);
  const y = (power) => top + ((high - power) / (high - low)) * (exactLane - 18 - top);
  const rule = (at, label) => svg.append(
    shape("line", { x1: left, x2: width, y1: at, y2: at }),
    shape("text", { x: left - 8, y: at + 4, "text-anchor": "end" }, label));

  svg.replaceChildren();
  for (let power = high; power >= low; power -= Math.ceil((high - low) / 5)) rule(y(power), power ? `1e${power}` : "1");
  rule(exactLane, "exact");
  rule(blankLane, "not measured");
  const rough = Math.max(1, kernels.length / (width / 90));
  const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
  for (let number = step; number <= kernels.length; number += step) {
    svg.append(shape("text", { x: Math.min(x(number), width - 16), y: height - 4, "text-anchor": "middle" }, count(number)));
  }
  // Failures and NaNs go on top, at full size however many kernels there are.
  const weight = (kernel) => (kernel.failed ? 2 : kernel.first_nan ? 1 : 0);
  const describe = (kernel) => `${kernel.name}: ${figure(kernel.error)}${kernel.first_nan ? ", with NaN" : ""}`;
  const dots = [];
  for (const kernel of [...kernels].sort((a, b) => weight(a) - weight(b))) {
    const dot = shape("circle", {
      class: stateOf(kernel) + (kernel.first_nan ? " nan" : ""),
      cx: x(kernel.number),
      cy: kernel.error === null ? blankLane : kernel.error > 0 ? y(Math.log10(kernel.error)) : exactLane,
      r: weight(kernel) ? 5.5 : kernels.length > 300 ? 1.6 : 4,
    }, shape("title", {}, describe(kernel)));
    dot.onclick = () => reveal(kernel);
    svg.append((dots[kernel.number - 1] = dot));
  }

  let chosen = -1;
  svg.onkeydown = (event) => {
    const target = { ArrowLeft: chosen - 1, ArrowRight: chosen + 1, Home: 0, End: kernels.length - 1 }[event.key];
    if (event.key === "Enter" && chosen >= 0) reveal(kernels[chosen]);
    if (target === undefined) return;
    event.preventDefault();
    dots[chosen]?.classList.remove("pointed");
    chosen = Math.max(0, Math.min(target, kernels.length - 1));
    dots[chosen].classList.add("pointed");
    svg.parentElement.querySelector("output").value = describe(kernels[chosen]);
  };
}

function position(flat, sizes) {
  const index = [];
  for (const size of [...sizes].reverse()) {
    index.unshift(flat % size);
    flat = Math.floor(flat / size);
  }
  return `[${index.join(", ")}]`;
}

function drawHeatMap(holder) {
  const map = JSON.parse(holder.dataset.map);
  const [canvas, caption] = [holder.querySelector("canvas"), holder.querySelector("output")];
  const style = getComputedStyle(holder);
  const colours = [..."0123456789"].map((level) => style.getPropertyValue(`--l${level}`));
  const elements = map.shape.reduce((a, b) => a * b, 1);
  const first = (across, down) => down * map.block[0] * map.width + across * map.block[1];
  [canvas.width, canvas.height] = [map.cells[0].length, map.cells.length];
  canvas.style.height = `${Math.min(160, 40 * canvas.height)}px`;
  const pen = canvas.getContext("2d");
  map.cells.forEach((cells, down) => [...cells].forEach((level, across) => {
    pen.fillStyle = colours[level];
    if (first(across, down) < elements) pen.fillRect(across, down, 1, 1);
  }));

  const pooled = map.block[0] * map.block[1] > 1;
  const about = `As ${count(map.height)} × ${count(map.width)}` + (pooled ? `; a cell is the worst of ${map.block.join(" × ")}` : "");
  canvas.onmousemove = (event) => {
    const across = Math.floor((event.offsetX / canvas.clientWidth) * canvas.width);
    const down = Math.floor((event.offsetY / canvas.clientHeight) * canvas.height);
    const [at, got, eager, gap] = map.worst[`${down},${across}`] ?? [first(across, down)];
    const place = position(at, map.shape);
    const right = `${pooled ? "From " : ""}${place}: right`;
    caption.value = got !== undefined ? `${place}: got ${got}, eager ${eager}, off by ${gap}` : at < elements ? right : about;
  };
  canvas.onmouseleave = () => (caption.value = about);
  caption.value = about;
}

function showMarkedLines(failure) {
  for (const code of failure.querySelectorAll(".listing pre")) {
    code.scrollTop = (code.querySelector(".marked")?.offsetTop ?? 0) - code.clientHeight / 2;
  }
}

// Returns a function that draws what depends on the window's width and colours.
function build(article) {
  const section = article.querySelector(".kernels");
  const kernels = JSON.parse(section.querySelector("script").textContent);
  kernels.forEach((kernel, at) => (kernel.number = at + 1));
  const reveal = buildTable(section, kernels);
  for (const failure of article.querySelectorAll(".failure")) {
    failure.ontoggle = () => showMarkedLines(failure);
  }
  for (const button of article.querySelectorAll(".copy")) {
    button.onclick = () => {
      getSelection().selectAllChildren(button.previousElementSibling);
      if (document.execCommand("copy")) button.textContent = "Copied";
    };
    button.onblur = () => (button.textContent = "Copy");
  }
  return () => {
    if (kernels.length) drawPlot(article.querySelector(".plot"), kernels, reveal);
    article.querySelectorAll(".heat").forEach(drawHeatMap);
  };
}

const articles = [...document.querySelectorAll("article")];
const chooser = document.getElementById("runs");
const painters = new Map();

// The address alone says what is shown, so that Back, Forward and a reload all agree with the menu.
function showRun() {
  const target = document.getElementById(location.hash.slice(1));
  const chosen = target?.closest("article") ?? articles[0];
  for (const article of articles) article.hidden = article !== chosen;
  if (chooser) chooser.value = chosen.id;
  document.title = chosen.dataset.title;
  if (!painters.has(chosen)) painters.set(chosen, build(chosen));
  painters.get(chosen)();
  return target;
}

function follow() {
  const target = showRun();
  if (target?.matches(".failure")) Object.assign(target, { open: true }).scrollIntoView();
  else if (target) scrollTo(0, 0);
}

chooser?.addEventListener("change", () => (location.hash = chooser.value));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", showRun);
addEventListener("resize", showRun);
addEventListener("hashchange", follow);
addEventListener("pageshow", showRun);
follow();
