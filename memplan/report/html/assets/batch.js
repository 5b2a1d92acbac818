// Required memory against the batch size. batch_estimate.py works out the figures.
"use strict";

const BATCH_HEADROOM = 1.5; // times the limit, so that the lines cross it well up the chart

function showBatches({ sizes, series, marks, limit_label, limit_bytes, batch_size }) {
  const hasLimit = limit_bytes !== null;
  const topBytes = hasLimit
    ? Math.max(BATCH_HEADROOM * limit_bytes, HEADROOM * Math.min(...series.map((each) => each.required_bytes[0])))
    : HEADROOM * highest(series.flatMap((each) => each.required_bytes));
  const unit = axisUnit(topBytes);
  const chart = newChart("Batch size", [0, sizes.at(-1)], `Required memory (${unit.name})`, topBytes / unit.bytes);
  chart.xaxes[0].ticker.setv({ min_interval: 1 });

  const legend = byId("batch-legend");
  for (const { kind, label, required_bytes } of series) {
    addLine(chart, sizes, required_bytes.map((bytes) => bytes / unit.bytes), kind);
    legend.append(legendEntry(`Estimate ${label}`, kind));
  }
  if (hasLimit) {
    addRule(chart, "width", limit_bytes / unit.bytes, "budget", "dashed");
    legend.append(legendEntry(`${limit_label}, ${formatSize(limit_bytes)}`, "budget", "dashed"));
    for (const { kind, size } of marks.filter((mark) => mark.size)) {
      addPoints(chart, [size], [limit_bytes / unit.bytes], kind, 10);
      const place = { x: size, y: limit_bytes / unit.bytes, x_offset: -4, y_offset: 6, text_align: "right" };
      addLabel(chart, formatCount(size), place, "ink");
    }
  }

  const cursor = addRule(chart, "height", 0, "ink", "solid", 0.75);
  let shown;
  function describe(index) {
    shown = clamp(index, 0, sizes.length - 1);
    const needs = series.map(({ label, required_bytes }) => `${formatSize(required_bytes[shown])} ${label}`);
    cursor.location = sizes[shown];
    byId("batch-readout").textContent = `Batch size ${formatCount(sizes[shown])} needs about ${needs.join(", ")}.`;
  }
  const pointAt = ({ x }) => describe(nearest(sizes, (size) => Math.abs(size - x)));
  onPointer(chart, "mousemove", pointAt);
  onTap(chart, pointAt);
  onArrows("batch-chart", (count) => describe(shown + count));
  describe(sizes.indexOf(batch_size));
  return showChart(chart, "batch-chart");
}
