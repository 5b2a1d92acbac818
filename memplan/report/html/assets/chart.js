// What the charts share: a Bokeh figure in the page's colours, lines across it, and the pointer.
"use strict";

const HEADROOM = 1.07;
const FAR_BUDGET = 3; // times the peak; such a line would flatten the rest

const field = (name) => ({ field: name });
const highest = (values) => Math.max(0, ...values);
const sum = (values) => values.reduce((total, value) => total + value, 0);
const axisUnit = (topBytes) => unitOf(topBytes / 4); // so that the ticks are whole numbers

// A canvas cannot follow the style sheet, so it is painted again when the scheme changes.
function painted(model, colours) {
  const paint = () => {
    const style = getComputedStyle(document.documentElement);
    const colourOf = (name) => style.getPropertyValue(`--${name}`).trim() || colourOf("baseline");
    for (const [property, name] of Object.entries(colours)) model[property] = colourOf(name);
  };
  paint();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paint);
  return model;
}

function newChart(xLabel, [xStart, xEnd], yLabel, yEnd) {
  const chart = Bokeh.Plotting.figure({
    sizing_mode: "stretch_both",
    tools: [],
    toolbar_location: null,
    x_range: new Bokeh.Range1d({ start: xStart, end: xEnd }),
    y_range: new Bokeh.Range1d({ start: 0, end: yEnd || 1 }),
    x_axis_label: xLabel,
    y_axis_label: yLabel,
    outline_line_color: null,
    min_border_right: 14,
  });
  painted(chart, { background_fill_color: "card", border_fill_color: "card" });
  const font = getComputedStyle(document.body).fontFamily;
  for (const axis of [...chart.xaxes, ...chart.yaxes]) {
    axis.setv({
      axis_label_text_font: font,
      axis_label_text_font_size: "12px",
      axis_label_text_font_style: "normal",
      major_label_text_font: font,
      major_label_text_font_size: "12px",
      axis_line_color: null,
      major_tick_line_color: null,
      minor_tick_line_color: null,
    });
    painted(axis, { axis_label_text_color: "muted", major_label_text_color: "muted" });
  }
  for (const grid of chart.xgrids) grid.visible = false;
  for (const grid of chart.ygrids) painted(grid, { grid_line_color: "rule" });
  return chart;
}

// `dimension` is "width" for a level line, and "height" for an upright one.
function addRule(chart, dimension, location, colour, dash, width = 1.5) {
  const rule = new Bokeh.Span({ dimension, location, line_dash: dash, line_width: width });
  chart.add_layout(painted(rule, { line_color: colour }));
  return rule;
}

function addGlyph(chart, glyph, colours, data) {
  return chart.add_glyph(painted(glyph, colours), new Bokeh.ColumnDataSource({ data }));
}

const XY = { x: field("x"), y: field("y") };

function addLine(chart, x, y, colour, width = 2) {
  const line = new Bokeh.Line({ ...XY, line_width: width, line_join: "round" });
  return addGlyph(chart, line, { line_color: colour }, { x, y });
}

function addPoints(chart, x, y, colour, size = 8) {
  return addGlyph(chart, new Bokeh.Scatter({ ...XY, size }), { fill_color: colour, line_color: "card" }, { x, y });
}

// Bokeh interprets a label, so `text` is never a name.
function addLabel(chart, text, place, colour) {
  const text_font = getComputedStyle(document.body).fontFamily;
  const label = new Bokeh.Label({ text, text_font, text_font_size: "11px", ...place });
  chart.add_layout(painted(label, { text_color: colour, background_fill_color: "card" }));
  return label;
}

function legendEntry(text, colour, dash = "solid") {
  return element("label", {}, coloured(`stroke ${dash}`, colour), text);
}

// `event` is Bokeh's name for it. The handler gets the position in the axes' own units.
function onPointer(chart, event, handler) {
  chart.on_event(event, { execute: handler });
}

// Bokeh takes any two quick taps for a double one, however far apart they are.
function onTap(chart, handler) {
  for (const event of ["tap", "doubletap"]) onPointer(chart, event, handler);
}

function nearest(values, distance) {
  const distances = values.map(distance);
  return distances.indexOf(Math.min(...distances));
}

async function showChart(chart, id) {
  const view = await Bokeh.Plotting.show(chart, byId(id));
  view.canvas_view.events_el.tabIndex = -1; // the chart's own element is its one Tab stop
}
