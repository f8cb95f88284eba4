// Draws what the nodes return under "tagloom". Users' text only ever goes into text nodes.
import { app } from "../../scripts/app.js";

// The height of each node's panel, and what it says until the node has run.
const PANELS = {
  TagloomLoadCaptions: [70, "The check's summary appears here."],
  TagloomCaptionsFromImages: [70, "The check's summary appears here."],
  TagloomTagImages: [50, "What was tagged appears here."],
  TagloomLoadRecipe: [160, "Run the workflow to see how the recipe is read."],
  TagloomPreviewCaptions: [260, "Run the workflow to see the captions."],
  TagloomTagExposure: [260, "Run the workflow to see the chart."],
  TagloomTrainStep: [70, "The report on the training appears here."],
};

function element(tag, classes, ...children) {
  const made = document.createElement(tag);
  made.className = classes.split(" ").filter(Boolean).map((name) => `tagloom-${name}`).join(" ");
  made.append(...children.filter(Boolean));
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

function contents({ picture, text, legend = {}, draws = [], bars = [] }) {
  const image = picture?.startsWith("data:image/") && Object.assign(element("img", "picture"), { src: picture });
  const key = Object.entries(legend).map(([kind, name]) => chip([name, kind]));
  const head = element("div", "head", image, element("div", "", element("div", "note", text), ...key));
  return [head, ...draws.map(draw), ...bars.map(tagRow)];
}

const extension = {
  name: "tagloom.panels",
  init() {
    const href = new URL("chips.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
  },
  loadedGraphNode(node) {
    // Older workflows hold true or false where there is now a list.
    const choice = node.comfyClass === "TagloomTrainSettings" && node.widgets.find(({ name }) => name === "train_text_encoder");
    if (typeof choice?.value === "boolean") choice.value = choice.value ? "on" : "off";
  },
  nodeCreated(node) {
    if (!Object.hasOwn(PANELS, node.comfyClass ?? "")) return;
    const [height, waiting] = PANELS[node.comfyClass];
    const panel = element("div", "panel", element("small", "", waiting));
    // Never saved: its value would land in a widget that a later release appends.
    node.addDOMWidget("view", "tagloom", panel, { serialize: false, getMinHeight: () => height }).serialize = false;
    const [width, least] = node.computeSize();
    node.setSize([Math.max(width, height > 100 ? 420 : 320), least]);
    const configured = node.onConfigure;
    node.onConfigure = function (saved) {
      configured?.call(this, saved);
      // The page saves its own line of progress after the widgets. In an older workflow, a newer widget has that place.
      for (const widget of this.widgets.filter(({ name }) => ["preset", "action"].includes(name))) {
        if (!widget.options.values.includes(widget.value)) widget.value = widget.options.values[0];
      }
    };
    const executed = node.onExecuted;
    node.onExecuted = function (output) {
      executed?.call(this, output);
      if (output?.tagloom) panel.replaceChildren(...output.tagloom.flatMap(contents));
    };
  },
};

// The host loads this file under the pack's folder name and under its project name.
if (!globalThis.tagloomPanels) app.registerExtension((globalThis.tagloomPanels = extension));
