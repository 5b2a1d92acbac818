// Memory through the step: one plan's categories as a stack, under a line for each plan and the measurement.
"use strict";

const LIVE_TENSORS_SHOWN = 6;
const SLACK = "slack_and_scratch";

const peakIndex = (plan) => plan.in_use_bytes.indexOf(highest(plan.in_use_bytes));
const isLive = (tensor, progress) => tensor.start <= progress && progress <= tensor.end;

const tensorBytesAt = (plan, index) => sum(Object.values(plan.bytes_by_category).map((sizes) => sizes[index]));

// The allocator holds more than the tensors, and that is the top of the stack.
function bytesAt(plan, category, index) {
  if (category === SLACK) return Math.max(plan.in_use_bytes[index] - tensorBytesAt(plan, index), 0);
  return plan.bytes_by_category[category]?.[index] ?? 0;
}

// A point's value holds until the next point, as it does in a trace.
const stepsX = (progress) => progress.flatMap((start, index) => [100 * start, 100 * (progress[index + 1] ?? 1)]);
const stepsY = (values) => values.flatMap((value) => [value, value]);

class Timeline {
  constructor(data, plans) {
    this.data = data;
    this.plans = plans;
    this.peakBytes = highest([...plans.flatMap((plan) => plan.in_use_bytes), data.measured_peak_bytes]);
    this.unit = axisUnit(this.peakBytes);
    this.chart = newChart("Progress through the step (%)", [0, 100], `Memory (${this.unit.name})`, 1);
    this.lines = [];
    this.addStack();
    this.addLines();
    this.addMarks();
    this.zoom = new Zoom(this.chart, () => 100 * this.plan.progress[this.picked]);
    // Pointing shows a moment in passing. A click, a tap or a key picks one, to which the chart returns.
    onPointer(this.chart, "mousemove", ({ x }) => this.describe(this.indexAt(x)));
    onPointer(this.chart, "mouseleave", () => this.describe(this.picked));
    onTap(this.chart, ({ x }) => this.pick(this.indexAt(x)));
    onArrows("timeline-chart", (count) => this.goTo(this.picked + count));
    byId("to-peak").onclick = () => this.goTo(peakIndex(this.plan));
  }

  scaled(sizesBytes) {
    return stepsY(sizesBytes.map((bytes) => bytes / this.unit.bytes));
  }

  addStack() {
    const categories = new Set(this.plans.flatMap((plan) => Object.keys(plan.bytes_by_category)));
    this.areas = [...categories, SLACK].map((category) => {
      const area = new Bokeh.VArea({ x: field("x"), y1: field("y1"), y2: field("y2"), fill_alpha: 0.8 });
      return [category, addGlyph(this.chart, area, { fill_color: category }, { x: [], y1: [], y2: [] })];
    });
  }

  addLines() {
    const { budget_bytes, observed, measured_bytes, measured_peak_bytes } = this.data;
    const curve = (text, colour, progress, sizesBytes, width) => {
      const line = addLine(this.chart, stepsX(progress), this.scaled(sizesBytes), colour, width);
      this.addToggle(line, highest(sizesBytes), legendEntry(text, colour));
    };
    const level = (text, colour, bytes, dash) => {
      const rule = addRule(this.chart, "width", bytes / this.unit.bytes, colour, dash);
      rule.visible = colour !== "budget" || bytes <= FAR_BUDGET * this.peakBytes;
      this.addToggle(rule, bytes, legendEntry(`${text}, ${formatSize(bytes)}`, colour, dash));
    };
    for (const plan of this.plans) {
      const colour = plan.is_baseline && this.plans.length > 1 ? "baseline" : "plan";
      curve(`Predicted: ${plan.name}`, colour, plan.progress, plan.in_use_bytes, colour === "plan" ? 2 : 1.25);
    }
    if (measured_bytes.length) {
      const progress = measured_bytes.map((_, index) => index / measured_bytes.length);
      curve(observed, "measured", progress, measured_bytes, 1.25);
    } else if (measured_peak_bytes !== null) {
      level(`${observed} peak`, "measured", measured_peak_bytes, "solid");
    }
    if (budget_bytes !== null) level("Budget", "budget", budget_bytes, "dashed");
  }

  addToggle(model, topBytes, entry) {
    const box = element("input", { type: "checkbox", checked: model.visible, autocomplete: "off" });
    box.onchange = () => {
      model.visible = box.checked;
      this.fitHeight();
    };
    entry.prepend(box);
    byId("lines").append(entry);
    this.lines.push({ model, topBytes });
  }

  addMarks() {
    this.cursor = addRule(this.chart, "height", 0, "ink", "solid", 0.75);
    this.turn = addRule(this.chart, "height", 0, "muted", "dotted", 1);
    this.turnLabel = addLabel(this.chart, "backward pass", { text_baseline: "top", x: 0, y: 0, x_offset: 5 }, "muted");
    this.span = new Bokeh.BoxAnnotation({ visible: false, fill_alpha: 0.25, line_alpha: 1 });
    this.chart.add_layout(painted(this.span, { fill_color: "span", line_color: "span" }));
  }

  stack(plan) {
    this.plan = plan;
    const x = stepsX(plan.progress);
    let belowBytes = plan.progress.map(() => 0);
    for (const [category, area] of this.areas) {
      const aboveBytes = belowBytes.map((bytes, index) => bytes + bytesAt(plan, category, index));
      area.data_source.data = { x, y1: this.scaled(belowBytes), y2: this.scaled(aboveBytes) };
      belowBytes = aboveBytes;
    }
    this.turn.visible = this.turnLabel.visible = plan.backward_start !== null;
    this.turn.location = this.turnLabel.x = 100 * plan.backward_start;
    this.fitHeight();
    byId("one-run").hidden = plan.is_the_predicted_peak;
    this.pick(peakIndex(plan));
  }

  fitHeight() {
    const shownBytes = this.lines.filter(({ model }) => model.visible).map(({ topBytes }) => topBytes);
    const topBytes = highest([1, ...shownBytes, ...this.plan.in_use_bytes]);
    this.chart.y_range.end = this.turnLabel.y = (HEADROOM * topBytes) / this.unit.bytes;
  }

  showSpan(tensor) {
    this.span.setv(tensor ? { visible: true, left: 100 * tensor.start, right: 100 * tensor.end } : { visible: false });
  }

  indexAt(percent) {
    return Math.max(this.plan.progress.findLastIndex((start) => 100 * start <= percent), 0);
  }

  pick(index) {
    this.picked = clamp(index, 0, this.plan.progress.length - 1);
    this.describe(this.picked);
    const chart = byId("timeline-chart");
    chart.ariaValueNow = this.cursor.location;
    chart.ariaValueText = byId("moment-title").textContent;
  }

  goTo(index) {
    this.pick(index);
    this.zoom.follow(this.cursor.location);
  }

  describe(index) {
    const { plan } = this;
    const progress = plan.progress[index];
    const entry = (colour, text, bytes, title = "") =>
      element(
        "div",
        { className: "entry", title },
        coloured("swatch", colour),
        element("span", {}, text),
        element("b", {}, formatSize(bytes)),
      );
    this.cursor.location = 100 * progress;
    const isPeak = index === peakIndex(plan) && plan.is_the_predicted_peak;
    const where = isPeak ? "the peak" : `${(100 * progress).toFixed(1)}%`;
    byId("moment-title").textContent = `Predicted at ${where}: ${formatSize(plan.in_use_bytes[index])}`;
    byId("moment-op").textContent = byId("moment-op").title = this.data.strings[plan.ops[index]];

    const categories = [...Object.keys(plan.bytes_by_category), SLACK].reverse();
    byId("moment-categories").replaceChildren(
      ...categories.map((category) => entry(category, spaced(category), bytesAt(plan, category, index))),
    );
    const live = plan.tensors.filter((tensor) => isLive(tensor, progress)).slice(0, LIVE_TENSORS_SHOWN);
    byId("moment-tensors").replaceChildren(
      ...live.map(({ category, layer, name, size_bytes }) => {
        // Scopes share their beginnings, so the ends tell them apart.
        const ending = (path, parts) => path.split("/").slice(-parts).join("/");
        const text = layer && layer !== name ? `${ending(layer, 2)} (${ending(name, 1)})` : name;
        return entry(category, text, size_bytes, name);
      }),
    );
  }
}
