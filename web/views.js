// Draws the views that the nodes send. Users' text only ever goes into text nodes.
import { api } from "../../scripts/api.js";

export function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes.split(" ").filter(Boolean).map((name) => `tagloom-${name}`).join(" ");
  made.append(...children.filter(Boolean));
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function bar(share, classes = "") {
  const filled = element("div", classes);
  filled.style.width = `${100 * share}%`;
  return element("div", "bar", filled);
}

function chip([text, kind, weight]) {
  return element("span", `chip ${kind}`, text, weight && element("small", "", ` ×${weight}`));
}

function draw({ chips, fill, facts }) {
  return element("div", "draw", element("div", "", ...chips.map(chip)), bar(fill), element("small", "", facts));
}

function tagRow({ tag, seen, images, rare }) {
  const figures = `${Math.round(100 * seen)}% · ${images} image${images === 1 ? "" : "s"}`;
  return element("div", "share", element("span", "", tag), bar(seen, rare ? "rare" : ""), element("small", "", figures));
}

function curves({ lines, words, size }) {
  return shape(
    "svg",
    { class: "tagloom-chart", viewBox: `0 0 ${size.join(" ")}` },
    ...lines.map(([points, stroke, width]) => shape("polyline", { points: points.join(" "), stroke, "stroke-width": width })),
    ...words.map(([[x, y], text, fill]) => shape("text", { x, y, fill }, text)),
  );
}

function figure({ title, ...place }) {
  const address = api.apiURL(`/view?${new URLSearchParams(place)}`);
  const image = Object.assign(element("img", ""), { src: address, alt: "" });
  const link = Object.assign(element("a", "", image), { href: address, target: "_blank" });
  return Object.assign(element("figure", "figure", link, element("small", "", title)), { title });
}

function grid([titles, ...rows]) {
  const row = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  return element("table", "grid", row("th", titles), ...rows.map((cells) => row("td", cells)));
}

export function contents({ error, picture, text, legend = {}, share, chart, table, pictures = [], draws = [], bars = [], notes }) {
  const image = picture?.startsWith("data:image/") && Object.assign(element("img", "picture"), { src: picture });
  const key = Object.entries(legend).map(([kind, name]) => chip([name, kind]));
  return [
    error && element("div", "error", error),
    element("div", "head", image, element("div", "", element("div", "note", text), ...key)),
    share !== undefined && bar(share),
    chart?.lines.length && curves(chart),
    table && grid(table),
    pictures.length && element("div", "figures", ...pictures.map(figure)),
    ...draws.map(draw),
    ...bars.map(tagRow),
    notes && element("div", "note", notes),
  ].filter(Boolean);
}
