// What is being shown, and the controls that change it.

const GRID = "All heads";
const VIEWS = {
  [GRID]: gridView,
  ...(DATA.picture && { Picture: pictureView }),
  Lines: linesView,
  "Heat map": heatView,
  Steps: stepsView,
};
const FIRST_VIEW = Object.keys(VIEWS)[1];
const READOUT_KEYS = 6;
const FRAME_PIXELS = 820;

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
const state = {
  map: DATA.maps[0],
  layer: DATA.maps[0].layers[0],
  head: 0,
  view: DATA.maps[0].layers.length * DATA.maps[0].heads > 1 ? GRID : FIRST_VIEW,
  headView: FIRST_VIEW, // What a head in the grid opens into.
};
let shown = null;
let renders = 0;

/** The chosen token. One that is pointed at comes before one that was clicked or focused. */
const chooser = {
  held: null,
  pointed: null,
  key: null,
  point(query, key = null) {
    if (query === this.pointed && key === this.key) return;
    Object.assign(this, { pointed: query, key });
    showQuery();
  },
  hold(query) {
    Object.assign(this, { held: query, pointed: null, key: null });
    showQuery();
  },
};

function showQuery() {
  if (!shown) return;
  const query = chooser.pointed ?? chooser.held ?? (shown.needsQuery ? 0 : null);
  shown.update(query);
  main.querySelectorAll(".query").forEach((button, index) => {
    button.setAttribute("aria-pressed", index === query);
  });
  byId("readout").replaceChildren(...(shown.hint ?? readout(query)));
}

/** The keys with the most weight, or the one key under the pointer. */
function readout(query) {
  if (query === null) return ["Point at a token, or reach it with Tab and the arrow keys."];
  const row = shown.weights.row(query);
  const heaviest = range(row.length).filter((key) => row[key]).sort((a, b) => row[b] - row[a]);
  const keys = chooser.key === null ? heaviest.slice(0, READOUT_KEYS) : [chooser.key];
  const chip = (key) =>
    element("span", { class: "chip" }, tokenText(state.map.keyTokens[key]), " ",
      element("span", { class: "weight" }, weightText(row[key])));
  return [
    element("b", {}, tokenText(state.map.queryTokens[query])),
    keys.length ? " looks at " : ` gives every token a weight of ${weightText(0)}`,
    ...keys.flatMap((key) => [chip(key), " "]),
  ];
}

async function render(changes = {}) {
  Object.assign(state, changes);
  if (state.view !== GRID) state.headView = state.view;
  Object.assign(chooser, { pointed: null, key: null });
  shown = null;
  main.setAttribute("aria-busy", true);
  showControls();
  const turn = ++renders;
  const { map, layer, head, view } = state;
  const weights = await load(map, layer, head, "weights");
  const built = await VIEWS[view]({ map, layer, head, weights, chooser, open });
  if (turn !== renders) return; // A later choice overtook this one while it was unpacking.
  shown = { ...built, weights };
  main.replaceChildren(...built.nodes);
  showQuery();
  main.setAttribute("aria-busy", false);
}

/** Changes the view from inside it, where the focused node is about to go. */
async function leaveFor(changes, byKeyboard) {
  await render(changes);
  scrollTo(0, 0);
  if (byKeyboard) main.querySelector("[tabindex='0']").focus();
}

function open(layer, head, click) {
  leaveFor({ layer, head, view: state.headView }, click.detail === 0);
}

function chooseMap(map) {
  chooser.held = null;
  const layer = map.layers.find(({ number }) => number === state.layer.number) ?? map.layers[0];
  render({ map, layer, head: Math.min(state.head, map.heads - 1) });
}

function showControls() {
  const press = (id, chosen) =>
    [...byId(id).children].forEach((node, index) => node.setAttribute("aria-pressed", index === chosen));
  const offer = (id, numbers, chosen) =>
    byId(id).replaceChildren(...numbers.map((n) => new Option(n, n, false, n === chosen)));
  press("maps", DATA.maps.indexOf(state.map));
  press("views", Object.keys(VIEWS).indexOf(state.view));
  offer("layer", state.map.layers.map(({ number }) => number), state.layer.number);
  offer("head", range(state.map.heads), state.head);
  byId("place").style.visibility = state.view === GRID ? "hidden" : "visible";
}

byId("maps").append(
  ...DATA.maps.map((map) => element("button", { click: () => chooseMap(map) }, map.name)),
);
byId("views").append(
  ...Object.keys(VIEWS).map((view) => element("button", { click: () => render({ view }) }, view)),
);
byId("layer").addEventListener("change", ({ target }) =>
  render({ layer: state.map.layers[target.selectedIndex] }),
);
byId("head").addEventListener("change", ({ target }) => render({ head: target.selectedIndex }));
addEventListener("keydown", ({ key }) => {
  if (key !== "Escape" || !shown || state.view === GRID) return;
  if (chooser.held === null) leaveFor({ view: GRID }, true);
  else chooser.hold(null);
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  readInks();
  render();
});
if (frameElement) {
  new ResizeObserver(() => {
    const height = Math.min(FRAME_PIXELS, document.body.offsetHeight + 20);
    requestAnimationFrame(() => (frameElement.style.height = `${height}px`));
  }).observe(document.body);
}

readInks();
render();
