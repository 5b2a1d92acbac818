// Text and elements. Names enter the page as text nodes only: never as markup, and never through
// Bokeh, whose labels and tooltips interpret $$, @{} and HTML.
"use strict";

const byId = (id) => document.getElementById(id);

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// A disabled button would drop the keyboard's focus.
const setUsable = (button, isUsable) => button.setAttribute("aria-disabled", !isUsable);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// `colour` is the name of a variable in page.css.
function coloured(className, colour, ...children) {
  const made = element("i", { className }, ...children);
  made.style.setProperty("--colour", `var(--${CSS.escape(colour)}, var(--baseline))`);
  return made;
}

// Lets a long name wrap after its slashes.
const breakable = (name) => name.split(/(?<=\/)/).flatMap((part) => [part, element("wbr")]);

const UNITS = [
  { name: "GiB", bytes: 2 ** 30, digits: 2 },
  { name: "MiB", bytes: 2 ** 20, digits: 1 },
  { name: "KiB", bytes: 2 ** 10, digits: 1 },
  { name: "B", bytes: 1, digits: 0 },
];

// As format_size in sizes.py.
const unitOf = (bytes) => UNITS.find((unit) => bytes >= unit.bytes * (1 - 0.05 / 1024)) ?? UNITS.at(-1);

function formatSize(bytes) {
  const unit = unitOf(bytes);
  return `${(bytes / unit.bytes).toFixed(unit.digits)} ${unit.name}`;
}

// As percent in wording.py.
const formatPercent = (share) => `${(100 * share).toFixed(share >= 0.0005 && share < 0.0995 ? 1 : 0)}%`;
const formatCount = (count) => count.toLocaleString("en");
const spaced = (category) => category.replaceAll("_", " ");

// As the macro `unbroken` in parts.html.
const unbroken = (parts) => parts.flatMap((part) => [" ", element("span", { className: "part" }, part)]).slice(1);

function enableCopying(box) {
  const [code, button] = box.children;
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code); // the browser keeps the clipboard from this page
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}
