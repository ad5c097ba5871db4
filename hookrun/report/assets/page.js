"use strict";
// Text from the results file enters the page through textContent alone.

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const NOT_FINITE = 255;
const MOST_SIDE_BY_SIDE = 24;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

const breakable = (name) => name.split(/(?<=[._=/])/).flatMap((part) => [part, element("wbr", "")]);
const distinct = (values) => [...new Set(values)];
const best = (maps) => maps.reduce((first, map) => (map.rank < first.rank ? map : first));
const framesOf = (map) => data.pool[map.frames];
const firstHeads = (map) => framesOf(map)?.samples.find((heads) => heads.length) ?? [];
const isOverTokens = (map) => firstHeads(map)[0]?.shape.length === 1;
const headName = (head) => (head ? `head ${head - 1}` : "mean of heads");
const isSweep = Object.values(data.runs).some(Boolean);
const runName = (run) => `${run}: ${data.runs[run]}`;

// What the reader asked for. A choice outlives menus that lack it, and the browser's history keeps it for Back.
// The controls are set from it alone, never the other way round.
const wanted = { lead: "method", opacity: 55, filter: "", ...history.state };
const remember = () => history.replaceState(wanted, "");

function offer(id, values, chosen, name = String) {
  const menu = $(id);
  menu.replaceChildren(...values.map((value) => new Option(name(value), value, false, value === chosen)));
  menu.disabled = values.length < 2;
  menu.parentElement.hidden = values.length < 2 && ["run", "head", "compare"].includes(id);
  return chosen;
}

const wantedOf = (id, values) => values.find((value) => String(value) === String(wanted[id])) ?? values[0];

// The maps that have as many of these values as possible, the first counting most.
const narrowed = (maps, ...pairs) =>
  pairs.reduce((left, [key, value]) => {
    const kept = left.filter((map) => String(map[key]) === String(value));
    return kept.length ? kept : left;
  }, maps);

const deepest = (maps) => maps.reduce((last, map) => (map.depth >= last.depth ? map : last));

// The menu that was used last leads: choosing a layer or a method may move to the run of the sweep that has it.
function chosenMap() {
  const family = best(narrowed(data.maps, ["run", wanted.run])).family;
  const keys = distinct([wanted.lead, "method", "layer", "run"]);
  const close = narrowed(data.maps, ["family", family], ...keys.map((key) => [key, wanted[key]]));
  return deepest(narrowed(close, ["method", best(close).method], ["layer", wanted.layer]));
}

// The maps to draw for each sample. It also sets the menus.
function chosenViews() {
  const map = chosenMap();
  const ofFamily = narrowed(data.maps, ["family", map.family]);
  const ofMethod = narrowed(ofFamily, ["method", map.method]).sort((one, other) => one.depth - other.depth);
  const heads = [...Array(firstHeads(map).length || 1).keys()];
  const values = (key, maps) => distinct(maps.map((each) => each[key]));
  offer("run", values("run", data.maps), map.run, runName);
  offer("method", values("method", ofFamily), map.method);
  offer("layer", values("layer", ofMethod), map.layer);
  const head = offer("head", heads, wantedOf("head", heads), headName);

  const closestBy = (key, maps) =>
    values(key, maps).map((value) => {
      const alike = narrowed(maps, [key, value], ["layer", map.layer], ["run", map.run]);
      return { map: deepest(alike), head };
    });
  const ids = (each) => JSON.stringify(data.pool[each.gallery].map((sample) => sample.id));
  const comparable = data.maps.filter((other) => other.method === map.method && ids(other) === ids(map));
  const views = {
    nothing: [{ map, head }],
    runs: closestBy("family", comparable),
    methods: closestBy("method", ofFamily),
    layers: closestBy("layer", ofMethod),
    heads: heads.map((head) => ({ map, head })),
  };
  const ways = Object.keys(views).filter((way) => way === "nothing" || views[way].length > 1);
  const way = offer("compare", ways, wantedOf("compare", ways));
  return { map, way, views: views[way] };
}

function overlay(frame, levels, signed) {
  const canvas = element("canvas", "");
  [canvas.height, canvas.width] = frame.shape;
  const pixels = new ImageData(canvas.width, canvas.height);
  const colours = signed ? data.colours.signed : data.colours.plain;
  const colour = (level) => (level === NOT_FINITE ? [255, 0, 255, 255] : [...colours[level], frame.flat ? 0 : 255]);
  levels.forEach((level, at) => pixels.data.set(colour(level), 4 * at));
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

function tokenTint(level, signed) {
  if (level === NOT_FINITE) return "magenta";
  const strength = signed ? (level - 127) / 127 : level / 254;
  return `rgb(${strength < 0 ? "50 130 230" : "240 90 40"} / ${0.75 * Math.abs(strength)})`;
}

// A token with no text is the rest of a character, which then shows the colours of all its tokens.
// `places` are those of the levels in the sequence, if they are of some tokens only. One that the file lacks is numbered.
function tokens(spelt, levels, signed, places) {
  if (places?.length !== levels.length) [spelt, places] = [places ? null : spelt, null];
  const words = places || spelt?.length === levels.length ? spelt : null;
  const levelAt = new Map([...levels].map((level, at) => [places?.[at] ?? at, level]));
  const pieces = [];
  for (const at of words?.keys() ?? levelAt.keys()) {
    const word = words?.[at] ?? (levelAt.has(at) ? String(at) : null);
    if (word === null) continue;
    if (word !== "" || !pieces.length) pieces.push({ text: word.trim() || "␣", tints: [] });
    if (levelAt.has(at)) pieces.at(-1).tints.push(tokenTint(levelAt.get(at), signed));
  }
  const spans = pieces.map(({ text, tints }) => {
    const span = element("span", tints.length ? "" : "unchosen", text);
    if (!tints.length) return span;
    const stops = tints.map((tint, at) => `${tint} ${(100 * at) / tints.length}% ${(100 * (at + 1)) / tints.length}%`);
    span.style.background = tints.length > 1 ? `linear-gradient(to right, ${stops})` : tints[0];
    return span;
  });
  return element("div", "tokens", ...spans);
}

// Every map says which it is. What sets it apart from its neighbours is bold.
function mapLabel(map, head, way) {
  const parts = {
    runs: isSweep ? `run ${way === "runs" ? runName(map.run) : map.run}` : "",
    methods: map.method,
    layers: map.layer,
    heads: firstHeads(map).length > 1 ? headName(head) : "",
  };
  const named = Object.entries(parts).filter(([, text]) => text);
  const nodes = named.map(([key, text]) => element(key === way ? "b" : "span", "", ...breakable(text)));
  return element("div", "", ...nodes.flatMap((node) => [" · ", node]).slice(1));
}

const photograph = (sample) => Object.assign(new Image(), { src: sample.picture, alt: sample.id });

function figure({ map, head }, index, way) {
  const sample = data.pool[map.gallery][index];
  const frames = framesOf(map);
  if (head >= firstHeads(map).length) head = 0;
  const frame = frames?.samples[index]?.[head];
  const levels = Uint8Array.from(atob(frame?.bytes ?? ""), (character) => character.charCodeAt(0));
  let drawn = element("div", `picture${frames?.signed ? " signed" : ""}${map.onPicture ? "" : " apart"}`);
  if (frame?.shape.length === 1) {
    drawn = tokens(sample[map.words], levels, frames.signed, map.narrowed ? sample.positions : null);
  } else {
    if (sample?.picture) drawn.append(photograph(sample));
    if (levels.length && (!frame.flat || levels.includes(NOT_FINITE))) drawn.append(overlay(frame, levels, frames.signed));
  }
  const range = frame?.range ?? (frames ? "the layer did not run for this sample" : "not drawn");
  const target = map.target && frame ? `for ${map.target}: ` : "";
  return element("figure", "", drawn, element("figcaption", "", mapLabel(map, head, way), element("div", "range", target, range)));
}

function about(sample) {
  const lines = [element("b", "", ...breakable(sample.id))];
  if (sample.prediction) lines.push(element("div", "", `predicted: ${sample.prediction}`));
  if (sample.label) lines.push(element("div", "", `label: ${sample.label}`));
  return element("div", "about", ...lines);
}

function legend(map) {
  const frames = framesOf(map);
  if (!frames) return "";
  const colours = frames.signed ? data.colours.signed : data.colours.plain;
  const stops = [0, 32, 64, 96, 127, 158, 190, 222, 254].map((level) =>
    isOverTokens(map) ? tokenTint(level, frames.signed) : `rgb(${colours[level]})`,
  );
  const scale = element("i", "");
  scale.style.background = `linear-gradient(to right, ${stops})`;
  const [low, high] = frames.signed ? ["against", "for"] : ["low", "high"];
  return element("span", "legend", low, scale, high);
}

// One for each kind of map that is shown. Where one method has several, each names its layers.
function captions(maps) {
  const kind = (map) => `${map.method} ${map.caption} ${framesOf(map)?.signed}`;
  return distinct(maps.map(kind)).map((each) => {
    const alike = maps.filter((map) => kind(map) === each);
    const [map] = alike;
    const isOneOfSeveral = maps.some((other) => other.method === map.method && kind(other) !== each);
    const where = isOneOfSeveral ? ` at ${distinct(alike.map((map) => map.layer)).join(", ")}` : "";
    return element("p", "", legend(map), element("b", "", `${map.method}${where}. `), map.caption);
  });
}

function drawMaps() {
  const { map, way, views } = chosenViews();
  const shown = views.slice(0, MOST_SIDE_BY_SIDE);
  const more = views.length > shown.length ? `The first ${shown.length} of ${views.length} are side by side.` : "";
  $("shown").replaceChildren(...(isSweep ? breakable(`Run ${runName(map.run)}`) : []));
  $("captions").replaceChildren(...captions(shown.map((view) => view.map)), more);
  $("opacity").parentElement.hidden = isOverTokens(map);
  $("gallery").className = isOverTokens(map) || shown.length > 3 ? "rows" : shown.length > 1 ? "few" : "";
  $("gallery").replaceChildren(
    ...data.pool[map.gallery].map((sample, index) => {
      const figures = shown.map((view) => figure(view, index, way));
      return element("div", "sample", element("div", "figures", ...figures), about(sample));
    }),
  );
}

function setOpacity() {
  $("opacity").value = wanted.opacity;
  $("gallery").style.setProperty("--opacity", wanted.opacity / 100);
}

function drawUnit() {
  const { layers, samples } = data.top;
  const places = [...layers.keys()];
  const name = (at) => layers[at].layer + (layers[at].run && ` (run ${layers[at].run})`);
  const layer = layers[offer("site", places, wantedOf("site", places), name)];
  const numbers = layer.units.map(({ unit }) => unit);
  const unit = layer.units[numbers.indexOf(offer("unit", numbers, wantedOf("unit", numbers)))];
  const cut = numbers.length < layer.count ? ` The menu has the ${numbers.length} of ${layer.count} units that reach highest.` : "";
  $("unit-about").textContent = `Unit ${unit.unit} of ${name(layers.indexOf(layer))}${unit.about && ": "}${unit.about}.${cut}`;
  $("top").replaceChildren(
    ...unit.top.map(([place, value, position, before, token, after]) => {
      const sample = samples[place];
      const where = position < 0 ? "" : ` at position ${position}`;
      const card = element("div", "sample", about(sample));
      card.firstChild.prepend(element("div", "", `${value}${where}`));
      if (token !== undefined) card.prepend(element("p", "", before, element("mark", "", token), after));
      if (sample.picture) card.append(element("div", "picture", photograph(sample)));
      return card;
    }),
  );
}

function filterRows() {
  if ($("filter").value !== wanted.filter) $("filter").value = wanted.filter;
  const words = wanted.filter.toLowerCase().split(/\s+/).filter(Boolean);
  const rows = [...document.querySelectorAll("#rows tbody tr")];
  for (const row of rows) {
    const text = [...row.cells].map((cell) => cell.textContent.toLowerCase()).join(" ");
    row.hidden = !words.every((word) => text.includes(word));
  }
  $("matches").textContent = words.length ? `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows match.` : "";
}

// Draws now, and again whenever one of these controls is used.
function follow(ids, draw, alsoSet = () => {}) {
  for (const id of ids) {
    $(id).addEventListener($(id).tagName === "SELECT" ? "change" : "input", () => {
      alsoSet(id);
      wanted[id] = $(id).value;
      draw();
    });
    $(id).addEventListener("change", remember);
  }
  draw();
}

if (data.maps.length) {
  follow(["opacity"], setOpacity);
  follow(["run", "method", "layer", "head", "compare"], drawMaps, (id) => {
    if (id === "head" || id === "compare") return;
    // What was never chosen stays as it is shown.
    const shown = chosenMap();
    if (id !== "run") wanted.run = shown.run;
    if (id === "layer") wanted.method = shown.method;
    wanted.method ??= shown.method;
    wanted.layer ??= shown.layer;
    wanted.lead = id;
  });
}
if (data.top.layers.length) follow(["site", "unit"], drawUnit);
follow(["filter"], filterRows);
$("filter").addEventListener("input", remember);
$("rows").open = wanted.rowsOpen ?? false;
$("rows").addEventListener("toggle", () => {
  wanted.rowsOpen = $("rows").open;
  remember();
});
addEventListener("hashchange", remember);

for (const chart of document.querySelectorAll(".chart")) {
  chart.addEventListener("pointerover", ({ target }) => {
    const title = target.querySelector(":scope > title");
    if (title) chart.querySelector("output").textContent = title.textContent;
  });
}

for (const button of document.querySelectorAll(".copyable button")) {
  button.addEventListener("click", async () => {
    const code = button.previousElementSibling;
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}
