// The view that follows one token through one head, from its query to its output.

function paintVector(canvas, vector) {
  return paint(canvas, 1, vector.length, (index) => vector[index] / DATA.vectorLevels);
}

const vectorCanvas = () => element("canvas", { class: "vector" });

function weightedSum(weights, values) {
  const sum = new Float32Array(values.columns);
  weights.forEach((weight, key) => {
    values.row(key).forEach((value, index) => (sum[index] += (value * weight) / WEIGHT_UNITS));
  });
  return sum;
}

async function stepsView({ map, layer, head, weights, chooser }) {
  const [queries, keys, values, scores, visible] = await Promise.all(
    ["queries", "keys", "values", "scores", "visible"].map((part) => load(map, layer, head, part)),
  );
  let step = 0;
  const title = (name, detail) => [
    element("b", { "data-step": ++step }, name),
    element("small", {}, detail),
  ];
  const heading = (name, detail) => element("th", { scope: "col" }, title(name, detail));
  const cells = (name) => map.keyTokens.map(() => element("td", { class: name }));
  const vectorCells = (matrix) =>
    range(matrix.rows).map((key) => element("td", {}, paintVector(vectorCanvas(), matrix.row(key))));

  const queryCanvas = vectorCanvas();
  const outputCanvas = vectorCanvas();
  const end = (name, detail, canvas) =>
    element("div", { class: `end ${name.toLowerCase()}-end` }, element("div", {}, title(name, detail)), canvas);
  const scoreCells = cells("score bar");
  const maskCells = cells("mask");
  const weightCells = cells("weight bar");

  // The order of these lines numbers the steps. Those that the model did not give are left out.
  const first = queries && end("Query", "what it seeks", queryCanvas);
  const columns = [
    keys && [heading("Key", "what each token offers"), vectorCells(keys)],
    scores && [heading("Score", keys ? "query · key, scale, bias" : "how well it fits"), scoreCells],
    visible && [heading("Mask", "may it look?"), maskCells],
    [heading("Weight", scores ? "softmax of the scores" : "as the model gave it"), weightCells],
    values && [heading("Value", "what each token passes on"), vectorCells(values)],
  ].filter(Boolean);
  const last = values && end("Output", "Σ weight × value", outputCanvas);

  const rows = map.keyTokens.map((token, key) =>
    element(
      "tr",
      {},
      element("th", { scope: "row" }, tokenText(token)),
      columns.map(([, column]) => column[key]),
    ),
  );
  const table = element(
    "table",
    {},
    element("thead", {}, element("tr", {}, element("td"), columns.map(([top]) => top))),
    element("tbody", {}, rows),
  );
  const rounding = [
    `Weights are the model's own, to ${DATA.weightDecimals} decimals.`,
    scores && `Scores are rounded to the nearest ${DATA.scoreStep}.`,
    (queries || keys || values) &&
      `Vectors are pictures, rounded to ${2 * DATA.vectorLevels + 1} shades for each head: ` +
        "blue above zero and orange below.",
    values && "The output is summed from those shades.",
  ];
  return {
    nodes: [
      queryGroup("sentence", queryButtons(map, chooser)),
      element("div", { class: "steps" }, first, table, last),
      note(rounding.filter(Boolean).join(" ")),
    ],
    needsQuery: true,
    update(query) {
      const row = weights.row(query);
      const scoreRow = scores?.row(query);
      const mostScore = (scores && largest(scoreRow)) || 1;
      if (queries) paintVector(queryCanvas, queries.row(query));
      if (values) paintVector(outputCanvas, weightedSum(row, values));
      rows.forEach((node, key) => {
        const masked = visible !== null && !visible.row(query)[key];
        node.classList.toggle("masked", masked);
        maskCells[key].textContent = masked ? "no: −∞" : "yes";
        weightCells[key].textContent = weightText(row[key]);
        fill(weightCells[key], row[key] / WEIGHT_UNITS);
        if (!scores) return;
        scoreCells[key].textContent = scoreText(scoreRow[key]);
        fill(scoreCells[key], scoreRow[key] / mostScore);
      });
    },
  };
}
