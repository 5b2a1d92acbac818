// The keyboard: keys for a chart, and rows that together take one Tab stop.
"use strict";

// `actions` maps the names of keys to what they do. The browser keeps all other keys, and its shortcuts.
function onKeys(target, actions) {
  target.addEventListener("keydown", (event) => {
    if (!Object.hasOwn(actions, event.key) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    actions[event.key](event);
  });
}

// Moves along a chart's points. `move` gets a number of points, which is infinite for either end.
function onArrows(chartId, move) {
  const stride = (event) => (event.shiftKey ? 10 : 1);
  onKeys(byId(chartId), {
    ArrowLeft: (event) => move(-stride(event)),
    ArrowRight: (event) => move(stride(event)),
    Home: () => move(-Infinity),
    End: () => move(Infinity),
  });
}

function makeTabStop(row) {
  for (const other of row.parentElement.querySelectorAll("[tabindex='0']")) other.tabIndex = -1;
  row.tabIndex = 0;
}

// Arrows move between the visible rows, and Enter or the space bar clicks one.
function enableRowKeys(body) {
  const move = (count) => (event) => {
    const rows = [...body.rows].filter((row) => !row.hidden);
    rows[clamp(rows.indexOf(event.target.closest("tr")) + count, 0, rows.length - 1)].focus();
  };
  const click = (event) => event.target.click();
  onKeys(body, {
    ArrowUp: move(-1),
    ArrowDown: move(1),
    Home: move(-Infinity),
    End: move(Infinity),
    Enter: click,
    " ": click,
  });
  body.addEventListener("focusin", (event) => makeTabStop(event.target.closest("tr")));
}
