// Dragging events and pictures, and the keys that do the same.
import { $ } from "./dom.js";
import { moveEvent, onGrid, pictureTime, removeSelected } from "./edits.js";
import { edit, listed, render, select, selected, state } from "./state.js";

const SNAP = 8; // pixels
const LEAST_DRAG = 4;
const KEY_STEP = 0.1; // seconds

// The seconds that the sheet spans. They are held during a drag, so that nothing slides under the pointer.
export const scale = { seconds: 1, held: false };

export function timeAt(clientX) {
  const { left, width } = $("#sheet").getBoundingClientRect();
  return Math.max(0, ((clientX - left) / width) * scale.seconds);
}

const timeOf = (item, part) => item.time ?? item[part === "end" ? "end" : "start"];

function move(draft, list, index, part, time) {
  const item = listed(list)[index];
  if (list === "events") moveEvent(draft, item, part, time);
  else item.time = pictureTime(time);
}

function drag(handle, list, index, down) {
  const item = listed(list)[index];
  const [part, perPixel] = [down.target.dataset.part ?? "both", scale.seconds / $("#sheet").clientWidth];
  const [origin, wasSelected] = [timeOf(item, part), item === selected(list)];
  // An edge sticks to those of the other events, unless they are moving with it.
  const follows = (other) => part === "end" && state.draft.ripple && other.start >= item.end;
  const edges = listed("events").flatMap((other) => (other === item || follows(other) ? [] : [other.start, other.end]));
  const stops = part === "both" && list === "events" ? edges.flatMap((at) => [at, at - item.end + item.start]) : edges;

  handle.setPointerCapture(down.pointerId);
  handle.focus({ preventScroll: true });
  handle.onpointermove = ({ clientX }) => {
    if (!(scale.held ||= Math.abs(clientX - down.clientX) >= LEAST_DRAG)) return;
    const wanted = origin + (clientX - down.clientX) * perPixel;
    const time = stops.find((stop) => Math.abs(stop - wanted) < SNAP * perPixel) ?? onGrid(wanted);
    edit((draft) => move(draft, list, index, part, time), down);
  };
  handle.onpointerup = () => !scale.held && wasSelected && part === "both" && startTyping(handle);
  handle.onlostpointercapture = () => {
    handle.onpointermove = handle.onpointerup = null;
    scale.held = false;
    render();
  };
}

function startTyping(handle) {
  const field = $("textarea", handle);
  field?.focus();
  field?.setSelectionRange(field.value.length, field.value.length);
}

function press(handle, list, index, event) {
  const { key, target, shiftKey, altKey } = event;
  const step = { ArrowLeft: -KEY_STEP, ArrowRight: KEY_STEP }[key];
  if (event.ctrlKey || event.metaKey || event.isComposing) return;
  if (target !== handle) {
    if (key !== "Escape" && key !== "Enter") return;
    handle.focus();
  } else if (step) {
    const part = shiftKey ? "end" : altKey ? "start" : "both";
    const ends = list === "keyframes" && pictureTime(KEY_STEP) !== KEY_STEP; // the model takes pictures only there
    const time = ends ? step * Infinity : timeOf(listed(list)[index], part) + step;
    edit((draft) => move(draft, list, index, part, time), (event.repeat && state.gesture) || event);
  } else if (key === "Enter") startTyping(handle);
  else if (key === "Delete" || key === "Backspace") removeSelected();
  else return;
  event.preventDefault();
}

export function makeMovable(handle, list, index) {
  handle.tabIndex = 0;
  handle.addEventListener("focusin", () => select(list, index));
  handle.onkeydown = (event) => press(handle, list, index, event);
  handle.onpointerdown = (event) => {
    if (event.button !== 0 || event.target.tagName === "TEXTAREA") return;
    event.preventDefault(); // or a touch would take the focus back from the caption
    drag(handle, list, index, event);
    select(list, index);
  };
  return handle;
}
