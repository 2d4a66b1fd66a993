// The curves, and the findings that are marked on them.

const PLOT = { width: 280, height: 122, left: 38, right: 272, top: 17, bottom: 105 };
const DASHES = ["none", "5 2", "2 2", "7 2 2 2"]; // so that no two lines differ by their colour alone

// Round numbers between low and high: about three of them.
function ticks(low, high, smallestGap = 0) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 3));
  const gap = Math.max(smallestGap, power * [1, 2, 5, 10].find((factor) => (high - low) / (factor * power) <= 5));
  const first = Math.ceil(low / gap);
  const count = Math.floor(high / gap) - first + 1;
  return Array.from({ length: count }, (_, place) => Number(((first + place) * gap).toPrecision(10)));
}

function lineStyle(place) {
  return { style: `color: var(--line-${place % 5})`, "stroke-dasharray": DASHES[place % DASHES.length] };
}

class Chart {
  constructor(panel, firstStep, lastStep) {
    this.series = panel.series.filter((series) => series.steps.length);
    this.firstStep = firstStep;
    this.lastStep = Math.max(lastStep, firstStep + 1);
    const values = this.series.flatMap((series) => series.values).sort((a, b) => a - b);
    const [least, most] = [values[0] ?? 0, values.at(-1) ?? 0];
    const margin = 0.06 * (most - least || Math.abs(most) || 1);
    this.low = least - margin;
    this.high = most + margin;

    this.cursor = svgElement("line", { class: "cursor", y1: PLOT.top, y2: PLOT.bottom });
    const about = { class: "plot", viewBox: `0 0 ${PLOT.width} ${PLOT.height}`, role: "slider", "aria-label": panel.title };
    Object.assign(about, { tabindex: 0, "aria-valuemin": firstStep, "aria-valuemax": lastStep });
    this.plot = svgElement("svg", about, this.axes(), this.series.map(this.lines, this), this.cursor);
    this.readouts = this.series.map(() => element("output", { "aria-live": "off" }));
    const caption = element("figcaption", {}, element("b", {}, visible(panel.title)), this.series.map(this.key, this));
    this.figure = element("figure", {}, caption, this.plot);
  }

  x(step) {
    return PLOT.left + ((step - this.firstStep) / (this.lastStep - this.firstStep)) * (PLOT.right - PLOT.left);
  }

  y(value) {
    return PLOT.bottom - ((value - this.low) / (this.high - this.low)) * (PLOT.bottom - PLOT.top);
  }

  stepUnder(pointer) {
    const box = this.plot.getBoundingClientRect();
    const share = (((pointer.clientX - box.left) / box.width) * PLOT.width - PLOT.left) / (PLOT.right - PLOT.left);
    return Math.round(this.firstStep + Math.min(1, Math.max(0, share)) * (this.lastStep - this.firstStep));
  }

  // The pointer or the keys call `pointAt` with a step. A click or Enter calls `open`.
  listen(pointAt, open) {
    this.plot.onpointermove = (event) => pointAt(this.stepUnder(event));
    this.plot.onclick = (event) => open(Number(event.target.closest(".marker")?.dataset.step ?? this.stepUnder(event)));
    this.plot.onkeydown = (event) => {
      const tenth = Math.ceil((this.lastStep - this.firstStep) / 10);
      const move = { ArrowLeft: -1, ArrowRight: 1, PageDown: -tenth, PageUp: tenth, Home: -Infinity, End: Infinity }[event.key];
      if (move) pointAt(Math.min(this.lastStep, Math.max(this.firstStep, this.step + move)));
      if (event.key === "Enter") open(this.step);
      if (move || event.key === "Enter") event.preventDefault();
    };
  }

  axes() {
    const label = tellingApart(ticks(this.low, this.high));
    const levels = ticks(this.low, this.high).map((value) => [
      svgElement("line", { class: "grid", x1: PLOT.left, x2: PLOT.right, y1: this.y(value), y2: this.y(value) }),
      svgElement("text", { x: PLOT.left - 4, y: this.y(value) + 3, "text-anchor": "end" }, label(value)),
    ]);
    const steps = ticks(this.firstStep, this.lastStep, 1).map((step) => {
      const anchor = this.x(step) > PLOT.right - 8 ? "end" : "middle";
      return svgElement("text", { x: this.x(step), y: PLOT.height - 4, "text-anchor": anchor }, String(step));
    });
    return [levels, steps];
  }

  lines({ steps, values, smoothed }, place) {
    const line = (heights, kind) => {
      const points = heights.map((value, i) => `${this.x(steps[i]).toFixed(1)},${this.y(value).toFixed(1)}`);
      return svgElement("polyline", { class: kind, points: points.join(" ") });
    };
    const dot = (value, i) => svgElement("circle", { cx: this.x(steps[i]), cy: this.y(value), r: 2, fill: "currentColor" });
    const parts = smoothed.length ? [line(values, "curve raw"), line(smoothed, "curve")] : [line(values, "curve"), values.map(dot)];
    return svgElement("g", lineStyle(place), parts);
  }

  key(series, place) {
    const sample = svgElement("svg", lineStyle(place), svgElement("line", { class: "curve", x2: 16, y1: 3, y2: 3 }));
    return element("span", { class: "key" }, sample, visible(`${series.label}: `), this.readouts[place]);
  }

  pointAt(step) {
    this.step = step;
    this.plot.setAttribute("aria-valuenow", step);
    filled(this.cursor, { x1: this.x(step), x2: this.x(step) }, []);
    this.series.forEach(({ steps, values }, place) => {
      const found = nearest(steps, step);
      this.readouts[place].textContent = short(values[found]) + (steps[found] === step ? "" : ` (step ${steps[found]})`);
    });
  }

  mark(finding, number) {
    const x = this.x(finding.step);
    const crowd = [...this.plot.querySelectorAll(".marker circle")].filter((c) => Math.abs(c.cx.baseVal.value - x) < 14);
    const y = 8 + 15 * crowd.length;
    const marker = svgElement(
      "g",
      { class: `marker ${finding.level}`, "data-step": finding.step },
      svgElement("title", {}, finding.evidence),
      svgElement("line", { x1: x, x2: x, y1: y + 7, y2: PLOT.bottom }),
      svgElement("circle", { cx: x, cy: y, r: 7 }),
      svgElement("text", { x, y: y + 3.5 }, String(number)),
    );
    this.plot.append(marker);
  }
}

// Returns a function that moves the cursor of every chart to a step. `open` is called with a step that was clicked.
function showCurves(run, open) {
  const charts = run.panels.map((panel) => new Chart(panel, run.first, run.last));
  let chosenStep = run.last;
  const pointAt = (step) => {
    byId("pointed").textContent = `The numbers are those of step ${step}.`;
    for (const chart of charts) chart.pointAt(step);
  };
  for (const chart of charts) {
    chart.listen(pointAt, open);
    chart.plot.onpointerleave = () => pointAt(chosenStep);
  }
  byId("curves").replaceChildren(...charts.map((chart) => chart.figure));
  showFindings(run, charts, open);
  pointAt(chosenStep);
  return (step) => pointAt((chosenStep = step));
}

function showFindings(run, charts, open) {
  const [main, others] = [[], []];
  for (const finding of run.findings) {
    const chart = charts[finding.panel];
    const isMain = finding.level === "alarm" || (chart && finding.level === "note") || finding.kind === "too_few_steps";
    const number = finding.level === "alarm" && chart ? main.length + 1 : null;
    if (number) chart.mark(finding, number);
    (isMain ? main : others).push(findingItem(finding, number, run.last, open));
  }
  byId("findings").replaceChildren(...main);
  const more = byId("more-findings");
  more.hidden = !others.length;
  more.firstElementChild.textContent = `${counted(others.length, "more finding")}, with no need for action`;
  more.lastElementChild.replaceChildren(...others);
}

function findingItem(finding, number, lastStep, open) {
  const level = { alarm: finding.now ? "Needs action." : "An alarm that has passed.", note: "", fine: "Fine." }[finding.level];
  const button = element("button", { type: "button" }, number && element("b", {}, `${number} · `), `step ${finding.step}`);
  button.onclick = () => open(finding.step);
  const advice = `${finding.advice === "Nothing." ? "" : finding.advice} (lessons/${finding.lesson})`;
  const words = [element("b", { class: finding.level }, level), " ", visible(finding.evidence), " "];
  const since = finding.now && finding.now !== finding.evidence && element("p", {}, `At step ${lastStep}: `, visible(finding.now));
  return element("li", { class: "finding" }, button, element("p", {}, words, element("span", { class: "quiet" }, advice)), since);
}
