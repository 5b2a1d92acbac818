// The layers at one plan's peak, as a tree that folds. layer_rows.py lists its rows.
"use strict";

class LayerTree {
  // `onPick` gets the name of a row and the layers that it holds.
  constructor(table, plan, onPick) {
    const [body] = table.tBodies;
    const open = [];
    this.nodes = plan.layers.map(([level, name, sizeBytes]) => {
      const node = { level, name, sizeBytes, parent: open[level - 2], children: [], isOpen: false };
      node.parent?.children.push(node);
      return (open[level - 1] = node);
    });
    for (const node of this.nodes) {
      node.row = this.row(node, node.sizeBytes / (plan.tensor_peak_bytes || 1));
      node.row.onclick = () => onPick({ name: node.name, layers: new Set(layersIn(node)), row: node.row });
      onKeys(node.row, {
        ArrowRight: () => this.fold(node, true),
        ArrowLeft: () => (node.isOpen ? this.fold(node, false) : node.parent?.row.focus()),
      });
    }
    body.append(...this.nodes.map((node) => node.row));
    enableRowKeys(body);
    this.fold(this.nodes[0], true);
  }

  row(node, share) {
    const toggle = element("span", { className: "toggle" });
    if (node.children.length) {
      toggle.onclick = (event) => {
        event.stopPropagation();
        this.fold(node, !node.isOpen);
      };
    }
    const name = element("td", {}, element("div", {}, toggle, element("span", {}, node.name)));
    name.style.paddingLeft = `${14 * (node.level - 1)}px`;
    const bar = element("i");
    bar.style.width = `${100 * share}%`;
    return element(
      "tr",
      { tabIndex: -1, ariaLevel: node.level },
      name,
      element("td", { className: "number" }, formatSize(node.sizeBytes)),
      element("td", { className: "number" }, formatPercent(share)),
      element("td", { className: "share" }, coloured("track", "plan", bar)),
    );
  }

  fold(folded, isOpen) {
    folded.isOpen = isOpen && folded.children.length > 0;
    for (const node of this.nodes) {
      node.row.hidden = node.parent !== undefined && (node.parent.row.hidden || !node.parent.isOpen);
      if (node.children.length) node.row.ariaExpanded = node.isOpen;
    }
    makeTabStop(folded.row); // the last one may be hidden now
  }
}

const layersIn = (node) => (node.children.length ? node.children.flatMap(layersIn) : [node.name]);
