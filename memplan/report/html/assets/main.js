// Starts each part that has data. `data-ready` on the body says that all are drawn.
"use strict";

function showTimeline(data) {
  const plans = data.timelines.map((plan) => unpackPlan(plan, data));
  const timeline = new Timeline(data, plans);
  const table = new TensorTable((tensor) => timeline.showSpan(tensor));
  const buttons = plans.map((plan) =>
    element("button", { type: "button", onclick: () => choose(plan) }, `Stack ${plan.name}`),
  );
  function choose(chosen) {
    plans.forEach((plan, index) => buttons[index].setAttribute("aria-pressed", plan === chosen));
    timeline.stack(chosen);
    table.list(chosen);
  }
  plans.forEach((plan, index) => {
    if (!plan.layers.length) return;
    new LayerTree(byId(`layers-${index}`), plan, (group) => {
      if (plan !== timeline.plan) choose(plan);
      table.limitTo(group);
    });
  });
  if (plans.length > 1) byId("stacked").append(...buttons);
  choose(plans.find((plan) => plan.is_leading) ?? plans[0]);
  return showChart(timeline.chart, "timeline-chart");
}

// On a narrow screen a row wraps, and each of its cells then shows its column's heading.
function labelCells(table) {
  const headings = [...table.tHead.rows[0].cells].map((heading) => heading.textContent);
  for (const cell of table.querySelectorAll("td")) cell.dataset.label = headings[cell.cellIndex];
  table.classList.add("wraps");
}

function listSections() {
  const link = (section) => element("a", { href: `#${section.id}` }, section.dataset.link);
  byId("contents").append(...[...document.querySelectorAll("section[data-link]")].map(link));
}

async function start() {
  const data = JSON.parse(byId("data").textContent);
  listSections();
  document.querySelectorAll(".command").forEach(enableCopying);
  document.querySelectorAll("table.facts").forEach(labelCells);
  if (data.timelines.length) await showTimeline(data);
  if (data.curve.length) await showCurve(data);
  if (data.batches) await showBatches(data.batches);
  requestAnimationFrame(() => setTimeout(() => (document.body.dataset.ready = "true")));
}

start();
