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
const headCount = (map) => data.pool[map.frames]?.samples[0]?.length ?? 1;
const headName = (head) => (head ? `head ${head - 1}` : "mean of heads");
const runName = (run) => `${run}: ${data.runs[run]}`;

// Fills a menu and returns its choice, which stays as it was if it is still on offer.
function offer(id, values, fallback, name = String) {
  const menu = $(id);
  const chosen = values.find((value) => String(value) === menu.value) ?? fallback;
  menu.replaceChildren(...values.map((value) => new Option(name(value), value, false, value === chosen)));
  menu.disabled = values.length < 2;
  menu.parentElement.hidden = values.length < 2 && id !== "method" && id !== "layer";
  return chosen;
}

// The maps to draw for each sample, as the menus stand.
function chosenViews() {
  const run = offer("run", distinct(data.maps.map((map) => map.run)), best(data.maps).run, runName);
  const ofRun = data.maps.filter((map) => map.run === run);
  const method = offer("method", distinct(ofRun.map((map) => map.method)), best(ofRun).method);
  const ofMethod = ofRun.filter((map) => map.method === method);
  const layer = offer("layer", ofMethod.map((map) => map.layer), ofMethod.at(-1).layer);
  const map = ofMethod.find((map) => map.layer === layer);
  const heads = [...Array(headCount(map)).keys()];
  const head = offer("head", heads, 0, headName);

  const closestBy = (key, maps) =>
    distinct(maps.map((map) => map[key])).map((value) => {
      const alike = maps.filter((map) => map[key] === value);
      return alike.find((map) => map.layer === layer) ?? alike.at(-1);
    });
  const sameSamples = (other) => data.pool[other.gallery][0]?.id === data.pool[map.gallery][0]?.id;
  const ofOtherRuns = data.maps.filter((other) => other.method === method && sameSamples(other));
  const views = {
    nothing: [{ map, head }],
    runs: closestBy("run", ofOtherRuns).map((map) => ({ map, head, name: runName(map.run) })),
    methods: closestBy("method", ofRun).map((map) => ({ map, head, name: `${map.method} · ${map.layer}` })),
    layers: ofMethod.map((map) => ({ map, head, name: map.layer })),
    heads: heads.map((head) => ({ map, head, name: headName(head) })),
  };
  const ways = Object.keys(views).filter((way) => way === "nothing" || views[way].length > 1);
  return { map, views: views[offer("compare", ways, "nothing")] };
}

function overlay(frame, levels, signed) {
  const canvas = element("canvas", "");
  [canvas.height, canvas.width] = frame.shape;
  const pixels = new ImageData(canvas.width, canvas.height);
  const colours = signed ? data.colours.signed : data.colours.plain;
  levels.forEach((level, at) => pixels.data.set([...(colours[level] ?? [255, 0, 255]), 255], 4 * at));
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return canvas;
}

function tokenTint(level, signed) {
  if (level === NOT_FINITE) return "magenta";
  const strength = signed ? (level - 127) / 127 : level / 254;
  return `rgb(${strength < 0 ? "50 130 230" : "240 90 40"} / ${0.75 * Math.abs(strength)})`;
}

function tokens(sample, levels, signed) {
  const words = sample.tokens?.length === levels.length ? sample.tokens : null;
  const spans = [...levels].map((level, at) => {
    const span = element("span", "", words ? words[at].trim() || "␣" : String(at));
    span.style.background = tokenTint(level, signed);
    return span;
  });
  return element("div", "tokens", ...spans);
}

function figure({ map, head, name }, index) {
  const sample = data.pool[map.gallery][index];
  const frames = data.pool[map.frames];
  const frame = frames?.samples[index]?.[head] ?? frames?.samples[index]?.[0];
  const levels = Uint8Array.from(atob(frame?.bytes ?? ""), (character) => character.charCodeAt(0));
  let drawn = element("div", frames?.signed ? "picture signed" : "picture");
  if (frame?.shape.length === 1) {
    drawn = tokens(sample, levels, frames.signed);
  } else {
    if (sample?.picture) drawn.append(Object.assign(new Image(), { src: sample.picture, alt: sample.id }));
    if (levels.length && !frame.flat) drawn.append(overlay(frame, levels, frames.signed));
  }
  let range = frame ? "no finite value" : "not drawn";
  if (frame?.range) range = frame.flat ? `${frame.range[0]} everywhere` : frame.range.map(short).join(" to ");
  if (levels.includes(NOT_FINITE)) range += "; magenta is not finite";
  const title = name ? element("b", "", ...breakable(name)) : "";
  const target = map.target ? `for ${map.target}: ` : "";
  return element("figure", "", drawn, element("figcaption", "", title, target, element("span", "", range)));
}

const short = (value) => (value && Math.abs(value) < 1e-3 ? value.toExponential(1) : String(value));

function about(sample) {
  const lines = [element("b", "", ...breakable(sample.id))];
  if (sample.prediction) lines.push(element("div", "", `predicted: ${sample.prediction}`));
  if (sample.label) lines.push(element("div", "", `label: ${sample.label}`));
  return element("div", "about", ...lines);
}

function drawLegend(frames, overTokens) {
  $("legend").hidden = !frames;
  if (!frames) return;
  const [low, scale, high] = $("legend").children;
  const colours = frames.signed ? data.colours.signed : data.colours.plain;
  const stops = [0, 32, 64, 96, 127, 158, 190, 222, 254].map((level) =>
    overTokens ? tokenTint(level, frames.signed) : `rgb(${colours[level]})`,
  );
  scale.style.background = `linear-gradient(to right, ${stops})`;
  [low.textContent, high.textContent] = frames.signed ? ["against", "for"] : ["low", "high"];
}

function drawMaps() {
  const { map, views } = chosenViews();
  const frames = data.pool[map.frames];
  const overTokens = frames?.samples[0]?.[0].shape.length === 1;
  const shown = views.slice(0, MOST_SIDE_BY_SIDE);
  const more = views.length > shown.length ? ` The first ${shown.length} of ${views.length} are side by side.` : "";
  $("caption").textContent = map.caption + more;
  $("opacity").parentElement.hidden = overTokens;
  const oneScale = shown.every((view) => data.pool[view.map.frames]?.signed === frames?.signed);
  drawLegend(oneScale && frames, overTokens);
  $("gallery").className = overTokens || shown.length > 3 ? "rows" : shown.length > 1 ? "few" : "";
  $("gallery").replaceChildren(
    ...data.pool[map.gallery].map((sample, index) =>
      element("div", "sample", element("div", "figures", ...shown.map((view) => figure(view, index))), about(sample)),
    ),
  );
}

function setOpacity() {
  $("gallery").style.setProperty("--opacity", $("opacity").value / 100);
}

if (data.maps.length) {
  for (const menu of document.querySelectorAll("#maps select")) menu.addEventListener("change", drawMaps);
  $("opacity").addEventListener("input", setOpacity);
  setOpacity();
  drawMaps();
}

$("filter").addEventListener("input", () => {
  const wanted = $("filter").value.toLowerCase();
  for (const row of document.querySelectorAll("#rows tbody tr")) {
    row.hidden = !row.textContent.toLowerCase().includes(wanted);
  }
});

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
