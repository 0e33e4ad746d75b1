// The draft that this tab is editing, its undo history, and the redrawing of whatever shows it.
import { example } from "./examples.js";
import { studio } from "./server.js";

const MAX_UNDO = 200;
const KEY = `draft ${studio.folder}`;
const views = [];

export const findTake = (name) => studio.takes.find((take) => take.name === name && !take.error);
export const newestFirst = () => studio.takes.toSorted((a, b) => b.time - a.time || b.name.localeCompare(a.name));
export const duration = (timeline) => Math.max(0, ...timeline.events.map((event) => event.end));

function firstDraft() {
  const take = newestFirst().find((each) => !each.error);
  const timeline = structuredClone(take?.timeline ?? example());
  return { timeline, take: take?.name, compare: false, keep: true, ripple: false, count: 1, seeds: "" };
}

export const state = {
  // A tab has its own draft. A new tab starts from the last one that was changed.
  draft: JSON.parse(sessionStorage[KEY] ?? localStorage[KEY] ?? null) ?? firstDraft(),
  selection: { list: "events", index: 0 },
  plan: null, // what Generate would do: {kept, made, remarks}
  fault: null, // why it cannot
  notice: null, // the outcome of the last action: {text, failed}
  past: [],
  future: [],
  gesture: null,
};

export const currentTake = () => findTake(state.draft.take);
export const listed = (list, timeline = state.draft.timeline) => timeline[list] ?? [];
export const selected = (list) => (state.selection?.list === list ? listed(list)[state.selection.index] : undefined);
export const onRender = (view) => views.push(view);

export function render(changes) {
  Object.assign(state, changes);
  for (const view of views) view();
}

export const select = (list, index) => render({ selection: list && { list, index } });
export const report = (error) => render({ notice: { text: error.message, failed: true } });

// Changes the draft in place, so keys that the page does not know survive. Each change of one `gesture`, such as a drag,
// replaces the last: they are undone as one, and "1" on the way to "1.5" leaves no ripple behind.
export function edit(change, gesture = null) {
  const [before, goesOn] = [JSON.stringify(state.draft), gesture !== null && gesture === state.gesture];
  if (goesOn) state.draft = JSON.parse(state.past.at(-1));
  change(state.draft);
  if (JSON.stringify(state.draft) === before) return;
  if (!goesOn) state.past = [...state.past.slice(-MAX_UNDO), before];
  save({ gesture, future: [] });
}

function travel(from, to) {
  if (!from.length) return;
  to.push(JSON.stringify(state.draft));
  save({ draft: JSON.parse(from.pop()), gesture: null });
}

export const undo = () => travel(state.past, state.future);
export const redo = () => travel(state.future, state.past);

function save(changes) {
  render({ ...changes, notice: null });
  try {
    localStorage[KEY] = sessionStorage[KEY] = JSON.stringify(state.draft);
  } catch {
    report(new Error("The browser has no room to keep this edit through a reload. Export it."));
  }
}

export function openTake(take) {
  edit((draft) => Object.assign(draft, { timeline: structuredClone(take.timeline), take: take.name, compare: false }));
}

export function isSame(first, second) {
  const essence = ({ prompt, events, keyframes = [], references = [] }) => [
    prompt.trim(),
    events.map(({ caption, start, end, weight = 1, lora }) => [caption.trim(), start, end, weight, lora]),
    keyframes.map(({ time, image }) => [time, image]).sort(),
    references,
  ];
  return JSON.stringify(essence(first)) === JSON.stringify(essence(second));
}

// The timeline as a file holds it: without the page's own marks, and with its pictures in order.
export function timelineFile() {
  const { timeline } = state.draft;
  const keyframes = timeline.keyframes?.toSorted((a, b) => a.time - b.time);
  return { ...timeline, events: timeline.events.map(({ again, ...event }) => event), keyframes };
}
