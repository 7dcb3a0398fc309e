// The pieces that views are made of. Users' text reaches the page only as text nodes.

function element(tag, attributes = {}, ...children) {
  const svg = tag === "svg" || tag === "path";
  const node = svg
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null));
  return node;
}

const note = (...text) => element("p", { class: "note" }, ...text);
const tokenText = (text) => element("bdi", { title: text }, text);

/** The colours of page.css, as [red, green, blue]. `readInks` follows a change of theme. */
const inks = {};
function readInks() {
  const style = getComputedStyle(document.documentElement);
  for (const name of ["accent", "negative", "glow"]) {
    inks[name] = style.getPropertyValue(`--${name}`).match(/\w\w/g).map((hex) => parseInt(hex, 16));
  }
}

/** How strongly to draw a weight. The square root keeps small ones in sight beside a large one. */
const strength = (weight, most) => Math.sign(weight) * Math.sqrt(Math.abs(weight) / (most || 1));

/** Gives a canvas one pixel for each cell, whose `shade(index)` is from -1 to 1. */
function paint(canvas, rows, columns, shade, ink = inks.accent) {
  canvas.width = columns;
  canvas.height = rows;
  const picture = new ImageData(columns, rows);
  const pixels = picture.data;
  for (let cell = 0; cell < rows * columns; cell++) {
    const amount = shade(cell);
    const colour = amount < 0 ? inks.negative : ink;
    for (let channel = 0; channel < 3; channel++) pixels[4 * cell + channel] = colour[channel];
    pixels[4 * cell + 3] = 255 * Math.abs(amount);
  }
  canvas.getContext("2d").putImageData(picture, 0, 0);
  return canvas;
}

/** A heat map of at most `side` pixels each way. A pixel takes the largest weight under it. */
function heatCanvas(weights, side = Infinity) {
  const rows = Math.min(weights.rows, side);
  const columns = Math.min(weights.columns, side);
  const pooled = new Int32Array(rows * columns);
  for (let query = 0; query < weights.rows; query++) {
    const row = weights.row(query);
    const start = Math.floor((query * rows) / weights.rows) * columns;
    for (let key = 0; key < row.length; key++) {
      const cell = start + Math.floor((key * columns) / row.length);
      if (Math.abs(row[key]) > Math.abs(pooled[cell])) pooled[cell] = row[key];
    }
  }
  const most = largest(pooled);
  return paint(element("canvas"), rows, columns, (cell) => strength(pooled[cell], most));
}

/** The picture, under whatever is laid over it. */
function picture(...over) {
  return element("div", { class: "picture" }, element("img", { src: DATA.picture.url, alt: "" }), over);
}

/** Colours each patch by the weight that it gets. `row` starts with the class token. */
function glow(canvas, row) {
  const patches = row.subarray(1);
  const most = largest(patches) || 1;
  return paint(canvas, ...DATA.picture.grid, (patch) => patches[patch] / most, inks.glow);
}

/** Makes `items` one stop for the Tab key, with arrow keys to move among them. */
function arrowKeys(items, columns = 1, start = 0) {
  const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
  let stop = items[start];
  items.forEach((item, index) => {
    item.tabIndex = item === stop ? 0 : -1;
    item.addEventListener("focus", () => {
      stop.tabIndex = -1;
      stop = item;
      stop.tabIndex = 0;
    });
    item.addEventListener("keydown", (event) => {
      const next = { Home: 0, End: items.length - 1 }[event.key] ?? index + moves[event.key];
      if (Number.isNaN(next) || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      items[Math.max(0, Math.min(next, items.length - 1))].focus();
    });
  });
}

/** A button for each query token. Pointing chooses it for the moment, and focus until later. */
function queryButtons(map, chooser, columns = 1) {
  const buttons = map.queryTokens.map((token, query) =>
    element(
      "button",
      {
        class: "query",
        // Not pointerenter, which also fires when the keyboard scrolls a token under the pointer.
        pointermove: () => chooser.point(query),
        pointerleave: () => chooser.point(null),
        focus: () => chooser.hold(query),
        click: () => chooser.hold(query),
      },
      tokenText(token),
    ),
  );
  arrowKeys(buttons, columns, chooser.held ?? 0);
  return buttons;
}

const queryGroup = (name, ...children) =>
  element("div", { class: name, role: "group", "aria-label": "Tokens that look" }, ...children);

/** Fills a share of the node's background, as a bar. */
function fill(node, share) {
  node.style.setProperty("--share", `${100 * Math.min(1, Math.abs(share))}%`);
  node.classList.toggle("below-zero", share < 0);
}
