// Reads the arrays that packing.py wrote. page.py joins the scripts into one module, this first.

const DATA = JSON.parse(document.getElementById("data").textContent);
const WEIGHT_UNITS = 10 ** DATA.weightDecimals;

const range = (count) => Array.from({ length: count }, (_, index) => index);
const largest = (numbers) => numbers.reduce((most, number) => Math.max(most, Math.abs(number)), 0);
const weightText = (units) => (units / WEIGHT_UNITS).toFixed(DATA.weightDecimals);
const scoreText = (steps) => (steps * DATA.scoreStep).toFixed(DATA.scoreStep < 0.1 ? 2 : 1);

/** The whole numbers of a packed array: deflated planes of bytes, with the sign in bit 0. */
async function unpack({ size, data }) {
  const text = atob(data);
  const deflated = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) deflated[i] = text.charCodeAt(i);
  const stream = new Response(deflated).body.pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const numbers = new Int32Array(size);
  for (let i = 0; i < size; i++) {
    let folded = 0;
    for (let at = i, shift = 0; at < bytes.length; at += size, shift += 8) {
      folded |= bytes[at] << shift;
    }
    numbers[i] = (folded >>> 1) ^ -(folded & 1);
  }
  return numbers;
}

/** Rows of equal length over one flat array. */
class Matrix {
  constructor(numbers, rows) {
    this.numbers = numbers;
    this.rows = rows;
    this.columns = numbers.length / rows;
  }

  row(index) {
    return this.numbers.subarray(index * this.columns, (index + 1) * this.columns);
  }
}

/** One head's weights, scores, queries, keys, values or mask; null if the model gave none. */
async function load(map, layer, head, part) {
  const packed = layer[part];
  if (!packed) return null;
  packed.numbers ??= unpack(packed);
  const numbers = await packed.numbers;
  const tokens = part === "keys" || part === "values" ? map.keyTokens : map.queryTokens;
  const ofHead = part === "visible" ? numbers : new Matrix(numbers, map.heads).row(head);
  return new Matrix(ofHead, tokens.length);
}
