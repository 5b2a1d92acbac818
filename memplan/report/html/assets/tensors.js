// The table of one plan's tensors. It holds a page of rows at a time, so that sorting stays quick.
"use strict";

const ROWS_A_PAGE = 60;

const markPicked = (row, isPicked) => row.setAttribute("aria-selected", isPicked);

// The reverse of _timeline in chart_data.py.
function unpackPlan(plan, { strings, no_layer }) {
  const totalsBytes = plan.progress.map((_, index) => tensorBytesAt(plan, index));
  const peak = plan.progress[totalsBytes.indexOf(highest(totalsBytes))]; // of the tensors, as in the layer tree
  const tensors = plan.tensors.map(([size_bytes, start, end, ...positions]) => {
    const [name, layer, category, fate, shape] = positions.map((position) => strings[position]);
    const words = [name, layer, spaced(category), fate, shape].join("\n").toLowerCase();
    const tensor = { size_bytes, start, end, lifetime: end - start, name, layer, category, fate, shape, words };
    return { ...tensor, isAtPeak: isLive(tensor, peak), treeLayer: fate === "resident" ? null : layer || no_layer };
  });
  return { ...plan, tensors, layers: plan.layers.map(([level, name, bytes]) => [level, strings[name], bytes]) };
}

class TensorTable {
  constructor(showSpan) {
    this.showSpan = showSpan;
    this.key = "size_bytes";
    this.isDescending = true;
    this.table = byId("tensors");
    this.table.onmouseleave = () => showSpan(this.picked);
    byId("search").oninput = byId("only-peak").onchange = () => this.restart();
    // After Back, the browser fills the filters in again without an event of their own.
    addEventListener("pageshow", () => setTimeout(() => this.restart()));
    byId("only-layer").onclick = () => {
      this.limitTo(null);
      byId("search").focus({ preventScroll: true });
    };
    enableRowKeys(this.table.tBodies[0]);
    byId("more").onclick = () => this.addPage();
    for (const heading of this.table.querySelectorAll("th")) heading.onclick = () => this.sortBy(heading.dataset.key);
  }

  list(plan) {
    this.plan = plan;
    this.pick(null);
    this.limitTo(null);
  }

  // `group` is a row of the layer tree. Picking it again lists all layers.
  limitTo(group) {
    if (this.group) markPicked(this.group.row, false);
    const wasLimited = Boolean(this.group);
    this.group = group?.row === this.group?.row ? null : group;
    if (this.group) {
      markPicked(group.row, true);
      byId("only-layer").textContent = `Only ${group.name} ×`;
      byId("search").value = "";
    }
    if (this.group || wasLimited) byId("only-peak").checked = Boolean(this.group);
    byId("only-layer").hidden = !this.group;
    this.restart();
  }

  sortBy(key) {
    this.isDescending = key === this.key ? !this.isDescending : key === "size_bytes" || key === "lifetime";
    this.key = key;
    this.restart();
  }

  matches() {
    const isOnlyPeak = byId("only-peak").checked;
    const collator = new Intl.Collator("en", { numeric: true });
    const order = (a, b) => (typeof a === "number" ? a - b : collator.compare(a, b));
    return searched(this.plan.tensors, byId("search").value)
      .filter((tensor) => tensor.isAtPeak || !isOnlyPeak)
      .filter((tensor) => !this.group || this.group.layers.has(tensor.treeLayer))
      .sort((a, b) => order(a[this.key], b[this.key]) * (this.isDescending ? -1 : 1));
  }

  restart() {
    for (const heading of this.table.querySelectorAll("th")) {
      const order = this.isDescending ? "descending" : "ascending";
      if (heading.dataset.key === this.key) heading.setAttribute("aria-sort", order);
      else heading.removeAttribute("aria-sort");
    }
    this.found = this.matches();
    this.table.tBodies[0].replaceChildren();
    this.table.parentElement.scrollTop = 0;
    this.addPage();
    if (this.found.length) makeTabStop(this.table.tBodies[0].rows[0]);
    const total = (tensors) => formatSize(sum(tensors.map((tensor) => tensor.size_bytes)));
    const count = `${formatCount(this.found.length)} tensor${this.found.length === 1 ? "" : "s"}`;
    const atPeak = this.found.filter((tensor) => tensor.isAtPeak);
    byId("tensor-total").textContent =
      `${count} (${this.plan.name}): ${total(this.found)} in all, of which ${total(atPeak)} is live at the peak.`;
  }

  addPage() {
    const body = this.table.tBodies[0];
    const page = this.found.slice(body.rows.length, body.rows.length + ROWS_A_PAGE);
    body.append(...page.map((tensor) => this.row(tensor)));
    const { unlisted_tensors } = this.plan;
    const unlisted = ` The ${formatCount(unlisted_tensors)} smallest of the step are neither listed nor added up.`;
    byId("tensor-count").textContent =
      `Showing ${formatCount(body.rows.length)} of ${formatCount(this.found.length)}.${unlisted_tensors ? unlisted : ""}`;
    byId("more").hidden = body.rows.length === this.found.length;
  }

  row(tensor) {
    const bar = element("i");
    Object.assign(bar.style, { marginLeft: `${98 * tensor.start}%`, width: `${98 * tensor.lifetime}%` });
    const title = `From ${(100 * tensor.start).toFixed(1)}% to ${(100 * tensor.end).toFixed(1)}% of the step`;
    const row = element(
      "tr",
      { tabIndex: -1 },
      element("td", { className: "number" }, formatSize(tensor.size_bytes)),
      element("td", { className: "layer" }, tensor.layer),
      element("td", { className: "name" }, ...breakable(tensor.name)),
      element("td", {}, tensor.shape),
      element("td", {}, coloured("swatch", tensor.category), spaced(tensor.category)),
      element("td", {}, tensor.fate),
      element("td", { title }, coloured("track", tensor.category, bar)),
    );
    markPicked(row, tensor === this.picked);
    row.onblur = () => this.showSpan(this.picked);
    row.onmouseenter = row.onfocus = () => this.showSpan(tensor);
    row.onclick = () => this.pick(tensor === this.picked ? null : tensor, row);
    return row;
  }

  pick(tensor, row) {
    this.picked = tensor;
    for (const each of this.table.tBodies[0].rows) markPicked(each, Boolean(tensor) && each === row);
    this.showSpan(tensor);
  }
}
