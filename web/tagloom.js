// Gives nodes their panels, and keeps each true to the last thing that happened to its node.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { contents, element } from "./views.js";

// The height of each node's panel, and what it says until the node has run.
const PANELS = {
  TagloomLoadCaptions: [70, "The check's summary appears here."],
  TagloomCaptionsFromImages: [70, "The check's summary appears here."],
  TagloomTagImages: [50, "What was tagged appears here."],
  TagloomLoadRecipe: [160, "Run the workflow to see how the recipe is read."],
  TagloomPreviewCaptions: [260, "Run the workflow to see the captions."],
  TagloomTagExposure: [260, "Run the workflow to see the chart."],
  TagloomTrainStep: [220, "The loss and the newest samples appear here."],
  TagloomLearningReport: [260, "Run the workflow to see what was learned."],
};

const shown = new WeakMap(); // for each workflow tab, its views by node. The host builds nodes anew on a change of tab
const queued = new Map(); // the views that belong to each queued prompt
let running;
let unconfirmed = new Set(); // nodes whose views are from an earlier run

function openViews() {
  const workflow = app.extensionManager?.workflow?.activeWorkflow ?? app;
  if (!shown.has(workflow)) shown.set(workflow, new Map());
  return shown.get(workflow);
}

function runningViews() {
  return running ?? openViews();
}

// Within a subgraph, a node's own ID comes last.
function keyOf(id) {
  return String(id).split(":").at(-1);
}

function show(id, view) {
  runningViews().set(keyOf(id), view);
  unconfirmed.delete(keyOf(id));
  redraw();
}

function redraw() {
  const views = openViews();
  for (const node of app.canvas?.graph?.nodes ?? []) {
    const isStale = views === running && unconfirmed.has(keyOf(node.id));
    node.tagloomShow?.(isStale ? undefined : views.get(keyOf(node.id)));
  }
}

function endEarly(id, last) {
  const view = runningViews().get(keyOf(id));
  for (const key of unconfirmed) runningViews().delete(key);
  show(id, view?.ended ? { ...view, error: last.error } : last);
}

function listen() {
  const on = (name, handler) => api.addEventListener(name, ({ detail }) => handler(detail));
  const queuePrompt = api.queuePrompt;
  api.queuePrompt = async function (...given) {
    const views = openViews();
    const answer = await queuePrompt.apply(this, given);
    queued.set(answer?.prompt_id, views);
    return answer;
  };
  on("execution_start", ({ prompt_id }) => {
    running = queued.get(prompt_id) ?? openViews();
    queued.delete(prompt_id);
    unconfirmed = new Set(running.keys());
  });
  on("execution_cached", ({ nodes }) => nodes.forEach((id) => unconfirmed.delete(keyOf(id))));
  on("execution_success", () => {
    unconfirmed.clear(); // they were no part of this run
    for (const [key, view] of runningViews()) if (view?.share !== undefined) show(key); // the host skipped it
  });
  on("executing", (id) => id && show(id, { text: "Working…", share: 0 }));
  on("tagloom.view", ({ node, view }) => show(node, view));
  on("executed", ({ node, output }) => show(node, output?.tagloom?.[0]));
  on("execution_error", ({ node_id, exception_message }) => endEarly(node_id, { error: exception_message.trim() }));
  on("execution_interrupted", ({ node_id }) => endEarly(node_id, { text: "Cancelled." }));
  on("reconnecting", () => {
    const text = "ComfyUI has stopped answering. When it is back, Run goes on from the last saved step.";
    for (const [key, view] of runningViews()) if (view?.share !== undefined) show(key, { text });
  });
  setInterval(redraw, 250); // hosts' versions share no event for a change of tab
}

const extension = {
  name: "tagloom.panels",
  init() {
    const href = new URL("chips.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
    listen();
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
      // Older workflows hold a line of progress after the widgets, where a newer widget has its place.
      for (const widget of this.widgets.filter(({ name }) => ["preset", "action"].includes(name))) {
        if (!widget.options.values.includes(widget.value)) widget.value = widget.options.values[0];
      }
    };
    let drawn;
    node.tagloomShow = (view) => {
      if (view !== drawn) panel.replaceChildren(...(view ? contents(view) : [element("small", "", waiting)]));
      drawn = view;
    };
  },
};

// The host loads this file under the pack's folder name and under its project name.
if (!globalThis.tagloomPanels) app.registerExtension((globalThis.tagloomPanels = extension));
