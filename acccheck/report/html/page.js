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
  tipped: (kernel) => kernel.tipped.length,
  ill: (kernel) => kernel.ill_conditioned_ops.length,
};

// An output's outcome in words, from best to worst. Older reports have none.
const OUTCOMES = {
  equal: "equals eager",
  rounding: "within rounding",
  tolerance: "your tolerance",
  undecided: "undecided",
  wrong: "wrong",
};

// The size of a difference means nothing in a mask or an index, so their elements are counted.
const isDiscrete = (output) => /^(bool|u?int)/.test(output.dtype);
// So are those of an output that differs only in where it is not finite.
const isCounted = (output) => isDiscrete(output) || (output.error === 0 && output.differing > 0);
const severity = (output) => Object.keys(OUTCOMES).indexOf(output.outcome);
const greatest = (values) => values.reduce((most, value) => (value === null || most > value ? most : value), null);
const total = (key) => (kernel) => kernel.outputs.reduce((sum, output) => sum + output[key], 0);
// What a column sorts by, where that is no field of the kernel.
const SORT_KEYS = {
  error: (kernel) => kernel.error ?? -1,
  why: (kernel) => greatest(kernel.outputs.map(severity)) ?? -1,
  dtype: (kernel) => kernel.outputs[0]?.dtype ?? "",
  range: (kernel) => kernel.outputs.reduce((most, output) => Math.max(most, -output.min, output.max), 0),
  nan: total("nan"),
  inf: total("inf"),
  zeros: total("zeros"),
};
const ASCENDING_FIRST = ["number", "name", "dtype"];

const count = (value) => value.toLocaleString("en-US");
const stateOf = (kernel) => (kernel.failed ? "failed" : kernel.undecided ? "undecided" : kernel.passed ? "passed" : "skipped");

const shortOp = (op) => op.replace(/^aten\.|\.default$/g, "");

// Adds what the plot and the table both need.
function prepare(kernel, at) {
  const passed = stateOf(kernel) === "passed";
  kernel.number = at + 1;
  // A library call may also differ in results that nothing uses, such as attention's seed.
  const isTipped = (output) => isDiscrete(output) && output.error > 0 && output.outcome !== "tolerance";
  kernel.tipped = passed && kernel.backend !== "extern" ? kernel.outputs.filter(isTipped) : [];
  kernel.error = greatest(kernel.outputs.filter((o) => !(passed && isDiscrete(o) && o.error)).map((o) => o.error));
  if (kernel.error === 0 && kernel.outputs.some((output) => output.differing)) kernel.error = null; // it is not exact
}

function difference(output) {
  if (output.error === 0 && !(output.differing ?? output.nan)) return "exact";
  if (!isCounted(output)) return figure(output.error);
  return output.differing ? `${count(output.differing)} of ${count(output.elements)}` : output.error ? "differs" : "–";
}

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

function nameCell(kernel) {
  const name = element(kernel.card ? "a" : "span", `name ${stateOf(kernel)}`, element("code", "", kernel.name));
  name.title = `${kernel.id} in ${kernel.graph}`;
  if (kernel.card) name.href = `#${kernel.card}`;
  const ops = kernel.ops.slice(-MAX_OPS).map(shortOp);
  const about = [kernel.short_source, (kernel.ops.length > MAX_OPS ? "… " : "") + ops.join(", ")];
  const notes = Object.entries(kernel.skip_reasons).map(([why, times]) => `Skipped ${count(times)}: ${why}`);
  if (kernel.ill_conditioned_ops.length) notes.push(`Ill-conditioned: ${kernel.ill_conditioned_ops.join(", ")}`);
  if (kernel.first_nan) notes.push(`First NaN: ${kernel.first_nan}`);
  const lines = notes.map((note) => element("div", "warning", note));
  if (kernel.tipped.length) {
    const why = "Some choices lie at a threshold or a tie, where rounding may tip them either way. Values computed from them may differ too.";
    lines.push(element("div", "muted tipped", why));
  }
  const details = element("div", "muted", about.filter(Boolean).join(" · "));
  details.title = kernel.source ?? "";
  return element("td", "", name, details, ...lines);
}

function outputCells(kernel) {
  const worst = [...kernel.outputs].sort((a, b) => severity(b) - severity(a)).slice(0, MAX_OUTPUTS);
  const outputs = kernel.outputs.filter((output) => worst.includes(output));
  const maker = ({ op }) => Object.assign(element("span", "none op", op?.split(".")[1] ?? ""), { title: op ?? "" });
  const why = (output) => (kernel.tipped.includes(output) ? "tipped by rounding" : OUTCOMES[output.outcome] ?? "–");
  const column = (className, line) => element("td", className, ...outputs.map((o) => element("div", ...line(o))));
  const share = (part) => element("span", "none", ` ${part < 0.01 ? "<1" : Math.floor(100 * part)}%`);
  const tally = (key, className) =>
    column("n", (o) => (o[key] ? [className, count(o[key]), share(o[key] / o.elements)] : ["none", "0"]));
  const cells = [
    column("output", (o) => ["", `${o.dtype} [${o.shape}]`, maker(o)]),
    column("n error", (o) => [o.outcome === "wrong" ? "wrong" : "", difference(o)]),
    column("why", (o) => [o.outcome === "equal" ? "none" : o.outcome === "wrong" ? "wrong" : "", why(o)]),
    column("n", (o) => ["", o.min === null ? "–" : `${figure(o.min)} … ${figure(o.max)}`]),
    tally("nan", "nan"),
    tally("inf", ""),
    tally("zeros", ""),
  ];
  const more = kernel.outputs.length - outputs.length;
  if (more) cells[0].append(element("div", "none", `and ${more} more in report.json`));
  const elements = outputs.map((o) => count(o.elements)).join("; ");
  const launches = kernel.measured === 1 ? "launch" : "launches";
  if (outputs.length) for (const cell of cells) cell.title = `Of ${elements} elements in ${kernel.measured} measured ${launches}`;
  return cells;
}

function row(kernel) {
  const counts = ["passed", "failed", "skipped"].map((key) => element("td", `n ${kernel[key] ? key : ""}`, count(kernel[key])));
  return element("tr", "", element("td", "n", kernel.number), nameCell(kernel), ...counts, ...outputCells(kernel));
}

// Returns a function that brings one kernel's row into view.
function buildTable(section, kernels) {
  const [search, show, body, position, previous, next] =
    ["input", ".show", "tbody", ".pager output", ".previous", ".next"].map((s) => section.querySelector(s));
  const headers = section.querySelectorAll("th");
  let [listed, sortedBy, sign] = [kernels, "number", 1];

  function turnTo(start) {
    const page = listed.slice(start, start + PAGE_ROWS);
    body.replaceChildren(...page.map(row));
    section.querySelector(".scroll").scrollTop = 0;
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

// A logarithmic axis, with lanes below it for exact results, tipped choices and kernels with no figure.
function drawPlot(svg, kernels, reveal) {
  const { width, height } = svg.getBoundingClientRect();
  const [left, top, exactLane, tippedLane, blankLane] = [92, 10, height - 62, height - 44, height - 26];
  const isOnAxis = (kernel) => kernel.error > 0 && !kernel.tipped.length;
  const lane = (kernel) => (kernel.tipped.length ? tippedLane : kernel.error === null ? blankLane : exactLane);
  const powers = kernels.filter(isOnAxis).map((k) => Math.log10(k.error));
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
  rule(tippedLane, "tipped choice");
  rule(blankLane, "not measured");
  const rough = Math.max(1, kernels.length / (width / 90));
  const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
  for (let number = step; number <= kernels.length; number += step) {
    svg.append(shape("text", { x: Math.min(x(number), width - 16), y: height - 4, "text-anchor": "middle" }, count(number)));
  }
  // Failures and NaNs go on top, at full size however many kernels there are.
  const weight = (kernel) => (kernel.failed ? 2 : kernel.first_nan ? 1 : 0);
  const amount = (kernel) => kernel.tipped.map((o) => `${difference(o)} in a ${o.dtype} output`).join(", ") || figure(kernel.error);
  const describe = (kernel) => `${kernel.name}: ${amount(kernel)}${kernel.first_nan ? ", with NaN" : ""}`;
  const dots = [];
  for (const kernel of [...kernels].sort((a, b) => weight(a) - weight(b))) {
    const dot = shape("circle", {
      class: stateOf(kernel) + (kernel.first_nan ? " nan" : ""),
      cx: x(kernel.number),
      cy: isOnAxis(kernel) ? y(Math.log10(kernel.error)) : lane(kernel),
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
  kernels.forEach(prepare);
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
  const chosen = location.hash ? target?.closest("article") : articles[0];
  for (const article of articles) article.hidden = article !== chosen;
  document.getElementById("lost").hidden = Boolean(chosen);
  if (chooser) chooser.value = chosen?.id ?? "";
  document.title = chosen?.dataset.title ?? "Not on this page | acccheck";
  if (chosen && !painters.has(chosen)) painters.set(chosen, build(chosen));
  painters.get(chosen)?.();
  return target;
}

function follow() {
  const target = showRun();
  if (target?.matches(".failure")) Object.assign(target, { open: true }).scrollIntoView();
  else if (location.hash) scrollTo(0, 0);
}

chooser?.addEventListener("change", () => {
  history.pushState(null, "", `#${chooser.value}`); // setting location.hash would take the focus away
  follow();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", showRun);
addEventListener("resize", showRun);
addEventListener("hashchange", follow);
addEventListener("pageshow", showRun);
follow();
