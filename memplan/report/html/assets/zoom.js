// The part of the step that the timeline shows, in percent: zooming and panning.
"use strict";

const NARROWEST_PERCENT = 2; // some ten of the timeline's points

class Zoom {
  // `pickedPercent` returns the moment to zoom in on.
  constructor(chart, pickedPercent) {
    this.range = chart.x_range;
    this.pickedPercent = pickedPercent;
    // A finger that drags must still scroll the page.
    if (!matchMedia("(pointer: coarse)").matches) chart.add_tools(new Bokeh.BoxZoomTool({ dimensions: "width" }));
    byId("zoom-in").onclick = () => this.scale(0.5);
    byId("zoom-out").onclick = () => this.scale(2);
    byId("zoom-reset").onclick = () => this.scale(Infinity);
    byId("pan-left").onclick = () => this.show(this.middle - this.width / 2, this.width);
    byId("pan-right").onclick = () => this.show(this.middle + this.width / 2, this.width);
    const [zoomIn, zoomOut] = [() => this.scale(0.5), () => this.scale(2)];
    onKeys(byId("timeline-chart"), { "+": zoomIn, "=": zoomIn, "-": zoomOut });
    this.range.change.connect(() => this.changed());
    this.changed();
  }

  get width() {
    return this.range.end - this.range.start;
  }

  get middle() {
    return this.range.start + this.width / 2;
  }

  shows(percent) {
    return this.range.start <= percent && percent <= this.range.end;
  }

  show(middle, wantedWidth) {
    const width = clamp(wantedWidth, NARROWEST_PERCENT, 100);
    const start = clamp(middle - width / 2, 0, 100 - width);
    this.range.setv({ start, end: start + width });
  }

  // After a pan or a drag away from the picked moment, the reader wants what is in view.
  scale(factor) {
    const picked = this.pickedPercent();
    this.show(this.shows(picked) ? picked : this.middle, this.width * factor);
  }

  follow(percent) {
    if (!this.shows(percent)) this.show(percent, this.width);
  }

  changed() {
    const { start, end } = this.range;
    const rounding = 1e-6;
    if (this.width < NARROWEST_PERCENT - rounding) return this.show(this.middle, NARROWEST_PERCENT); // from a drag
    const isWhole = this.width > 100 - rounding;
    byId("zoom-range").textContent = isWhole ? "" : `Showing ${start.toFixed(1)}% to ${end.toFixed(1)}%.`;
    setUsable(byId("zoom-in"), this.width > NARROWEST_PERCENT + rounding);
    setUsable(byId("zoom-out"), !isWhole);
    setUsable(byId("zoom-reset"), !isWhole);
    setUsable(byId("pan-left"), start > rounding);
    setUsable(byId("pan-right"), end < 100 - rounding);
  }
}
