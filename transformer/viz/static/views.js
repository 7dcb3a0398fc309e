// A view is given the head to show. It returns its nodes, and `update(query)`, which shows where
// one token looks; `query` is null when no token is chosen.

async function gridView({ map, layer: current, head: currentHead, chooser, open }) {
  const query = chooser.held ?? 0;
  const buttons = await Promise.all(
    map.layers.flatMap((layer) =>
      range(map.heads).map(async (head) => {
        const weights = await load(map, layer, head, "weights");
        const title = `Layer ${layer.number}, head ${head}`;
        return element(
          "button",
          { title, "aria-label": title, click: (event) => open(layer, head, event) },
          DATA.picture
            ? picture(glow(element("canvas"), weights.row(query)))
            : heatCanvas(weights, 64),
        );
      }),
    ),
  );
  arrowKeys(buttons, map.heads, map.layers.indexOf(current) * map.heads + currentHead);
  const grid = element(
    "div",
    { class: "grid", style: `--heads: ${map.heads}` },
    element("span"),
    range(map.heads).map((head) => element("span", {}, `Head ${head}`)),
    map.layers.flatMap((layer, index) => [
      element("span", { class: "layer" }, `Layer ${layer.number}`),
      ...buttons.slice(index * map.heads, (index + 1) * map.heads),
    ]),
  );
  const hint = DATA.picture
    ? ["Where ", element("b", {}, tokenText(map.queryTokens[query])), " looks, in each head. Choose one to open it."]
    : ["In each head, a row shows where one token looks. Choose a head to open it."];
  return { nodes: [grid, note("Each head is shaded on its own scale.")], hint, update() {} };
}

function linesView({ map, weights, chooser }) {
  const OPACITIES = 50;
  const rows = Math.max(weights.rows, weights.columns);
  const svg = element("svg", {
    viewBox: `0 0 1 ${rows}`,
    preserveAspectRatio: "none",
    style: `height: calc(${rows} * var(--row))`,
    "aria-hidden": true,
  });

  // Lines of one opacity share a path, so that thousands of them make only a few nodes.
  function lines(queries) {
    const paths = range(OPACITIES + 1).map(() => []);
    for (const query of queries) {
      weights.row(query).forEach((weight, key) => {
        const level = Math.min(OPACITIES, Math.round((OPACITIES * Math.abs(weight)) / WEIGHT_UNITS));
        if (level) paths[level].push(`M0 ${query + 0.5}L1 ${key + 0.5}`);
      });
    }
    const power = queries.length === 1 ? 0.6 : 1;
    return paths.map((path, level) =>
      element("path", { d: path.join(""), "stroke-opacity": (level / OPACITIES) ** power }),
    );
  }

  const all = lines(range(weights.rows));
  const numbers = map.keyTokens.map(() => element("span", { class: "weight" }));
  const keys = map.keyTokens.map((token, key) =>
    element("div", { class: "key bar" }, tokenText(token), numbers[key]),
  );
  const queries = queryGroup("queries", queryButtons(map, chooser));
  return {
    nodes: [
      element("div", { class: "lines" }, queries, svg, element("div", { class: "keys" }, keys)),
      note("Tokens on the left look at tokens on the right. Weights under 0.01 get no line."),
    ],
    update(query) {
      svg.replaceChildren(...(query === null ? all : lines([query])));
      const row = query === null ? null : weights.row(query);
      keys.forEach((node, key) => {
        numbers[key].textContent = row ? weightText(row[key]) : "";
        fill(node, row ? row[key] / WEIGHT_UNITS : 0);
      });
    },
  };
}

function heatView({ map, weights, chooser }) {
  const cell = Math.max(14, Math.min(34, Math.floor(420 / Math.max(weights.rows, weights.columns))));
  const canvas = heatCanvas(weights);
  const marker = element("div", { class: "marker" });
  const keys = map.keyTokens.map((token) => element("div", {}, tokenText(token)));
  const at = (offset, count) => Math.max(0, Math.min(count - 1, Math.floor(offset / cell)));
  canvas.addEventListener("pointermove", ({ offsetX, offsetY }) =>
    chooser.point(at(offsetY, weights.rows), at(offsetX, weights.columns)),
  );
  canvas.addEventListener("pointerleave", () => chooser.point(null));
  canvas.addEventListener("click", ({ offsetY }) => chooser.hold(at(offsetY, weights.rows)));
  const heat = element(
    "div",
    { class: "heat", style: `--row: ${cell}px` },
    element("span", { class: "corner" }),
    element("div", { class: "keys" }, keys),
    queryGroup("queries", queryButtons(map, chooser)),
    element("div", { class: "cells" }, canvas, marker),
  );
  const most = largest(weights.numbers);
  const ramp = paint(element("canvas", { class: "ramp" }), 1, 64, (x) => strength(x, 63));
  return {
    nodes: [heat, note("Rows look at columns. Weight ", weightText(0), ramp, weightText(most))],
    update(query) {
      marker.hidden = query === null;
      marker.style.top = `${query * cell}px`;
      keys.forEach((node, key) => node.classList.toggle("chosen", key === chooser.key));
    },
  };
}

function pictureView({ map, weights, chooser }) {
  const [rows, columns] = DATA.picture.grid;
  const [classToken, ...patches] = queryButtons(map, chooser, columns);
  const style = `grid-template: repeat(${rows}, 1fr) / repeat(${columns}, 1fr)`;
  const canvas = element("canvas");
  const caption = element("figcaption");
  const from = element(
    "figure",
    {},
    element("figcaption", {}, "Point at a patch, or at ", classToken),
    picture(element("div", { class: "patches", style }, patches)),
  );
  return {
    nodes: [
      queryGroup("pictures", from, element("figure", {}, caption, picture(canvas))),
      note("The more yellow a patch, the more weight it gets."),
    ],
    needsQuery: true,
    update(query) {
      const row = weights.row(query);
      glow(canvas, row);
      const most = weightText(largest(row.subarray(1)));
      caption.textContent = `Top patch ${most}, class token ${weightText(row[0])}`;
    },
  };
}
