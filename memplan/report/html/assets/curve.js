// Memory against time: a point for each plan, and the picked one's nodes and command.
"use strict";

function showCurve({ curve, budget_bytes, card_bytes, plan_required_bytes, strings }) {
  const sizesBytes = curve.map((point) => point.required_bytes);
  const hasBudget = budget_bytes !== null && budget_bytes <= FAR_BUDGET * highest(sizesBytes);
  const unit = axisUnit(highest(sizesBytes));
  const x = sizesBytes.map((bytes) => bytes / unit.bytes);
  const y = curve.map((point) => 100 * point.compute_overhead);
  const shown = hasBudget ? [...x, budget_bytes / unit.bytes] : x;
  const margin = 0.05 * (highest(shown) - Math.min(...shown) || highest(shown) || 1);
  const xRange = [Math.min(...shown) - margin, highest(shown) + margin];
  const yTop = highest(y) || 1;
  const chart = newChart(`Required memory (${unit.name})`, xRange, "Extra step time (%)", HEADROOM * yTop);
  chart.y_range.start = -0.05 * yTop;

  addLine(chart, x, y, "plan", 1.25);
  const isAboveCard = (index) => card_bytes !== null && sizesBytes[index] > card_bytes;
  const within = (values) => values.filter((_, index) => !isAboveCard(index));
  const above = (values) => values.filter((_, index) => isAboveCard(index));
  addPoints(chart, within(x), within(y), "plan", 9);
  const ring = new Bokeh.Scatter({ ...XY, size: 18, fill_color: null, line_width: 2 });
  const mark = addGlyph(chart, ring, { line_color: "ink" }, { x: [], y: [] });
  byId("curve-legend").append(legendEntry("Predicted plans", "plan"));
  if (above(x).length) {
    const cross = new Bokeh.Scatter({ ...XY, marker: "x", size: 9, line_width: 2 });
    addGlyph(chart, cross, { line_color: "bad" }, { x: above(x), y: above(y) });
    const text = `Above the card's ${formatSize(card_bytes)}`;
    byId("curve-legend").append(element("label", {}, element("b", { className: "bad" }, "×"), text));
  }
  if (hasBudget) {
    addRule(chart, "height", budget_bytes / unit.bytes, "budget", "dashed");
    byId("curve-legend").append(legendEntry(`Budget, ${formatSize(budget_bytes)}`, "budget", "dashed"));
  }

  let picked;
  function pick(wanted) {
    const index = (picked = clamp(wanted, 0, curve.length - 1));
    const point = curve[index];
    mark.data_source.data = { x: [x[index]], y: [y[index]] };
    byId("point-title").textContent = `Needs ${formatSize(point.required_bytes)}`;
    byId("point-figures").textContent =
      `Predicted peak ${formatSize(point.predicted_peak_bytes)}, for ${point.extra_time}.`;
    byId("point-above").hidden = !isAboveCard(index);
    if (point.command !== null) {
      document.querySelector("#curve .command code").replaceChildren(...unbroken(point.command));
      byId("point-repeats").hidden = !point.is_repeatable;
      byId("point-searches").hidden = point.is_repeatable;
    }
    byId("point-count").textContent = `Nodes kept: ${formatCount(point.nodes.length)}`;
    byId("point-nodes").textContent = point.nodes.map((node) => strings[node]).join("\n");
    setUsable(byId("point-less"), index > 0);
    setUsable(byId("point-more"), index < curve.length - 1);
  }

  byId("point-less").onclick = () => pick(picked - 1);
  byId("point-more").onclick = () => pick(picked + 1);
  onArrows("curve-chart", (count) => pick(picked + count));
  onTap(chart, (tap) => {
    const xPixels = chart.inner_width / (xRange[1] - xRange[0]);
    const yPixels = chart.inner_height / (chart.y_range.end - chart.y_range.start);
    pick(nearest(x, (_, index) => Math.hypot((x[index] - tap.x) * xPixels, (y[index] - tap.y) * yPixels)));
  });
  pick(nearest(sizesBytes, (bytes) => Math.abs(bytes - plan_required_bytes)));
  return showChart(chart, "curve-chart");
}
