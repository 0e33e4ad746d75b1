// The changes that the pointer, the keyboard and the inspector make to a timeline.
import { $, showValue } from "./dom.js";
import { newCaption } from "./examples.js";
import { studio } from "./server.js";
import { duration, edit, listed, select, state } from "./state.js";

const GRID = 0.05; // seconds
const LEAST_LENGTH = 0.1;
const NEW_LENGTH = 1;

const tidy = (time) => Number(time.toFixed(4));
export const onGrid = (time) => tidy(Math.round(time / GRID) * GRID);

// `part` is "start", "end", or "both" to move the whole event so that it starts at `time`.
export function moveEvent(draft, event, part, time) {
  if (part === "start") event.start = tidy(Math.max(0, Math.min(time, event.end - LEAST_LENGTH)));
  else if (part === "end") setEnd(draft, event, tidy(Math.max(time, event.start + LEAST_LENGTH)));
  else [event.start, event.end] = [0, event.end - event.start].map((offset) => tidy(Math.max(0, time) + offset));
}

export function setEnd(draft, event, end) {
  if (end > event.start) ripple(draft, event, end - event.end);
  event.end = end;
}

function ripple(draft, event, shift) {
  if (!draft.ripple) return;
  for (const later of draft.timeline.events.filter((other) => other !== event && other.start >= event.end)) {
    [later.start, later.end] = [tidy(later.start + shift), tidy(later.end + shift)];
  }
  for (const later of listed("keyframes").filter(({ time }) => time >= event.end)) later.time = tidy(later.time + shift);
}

// The nearest time at which the model takes a picture.
export function pictureTime(time) {
  const [{ first, middle, last }, end] = [studio.refusals, duration(state.draft.timeline)];
  if (!middle) return tidy(Math.min(Math.max(time, 0), end));
  return first || (!last && time > end / 2) ? end : 0;
}

export function addEvent(start = duration(state.draft.timeline)) {
  const { events } = state.draft.timeline;
  const end = Math.min(start + NEW_LENGTH, ...events.map((other) => other.start).filter((next) => next > start));
  edit(() => events.push({ caption: newCaption(events.length), start, end: tidy(end) }));
  select("events", events.length - 1);
  const field = $("#events > :last-child textarea");
  field.focus();
  field.select();
}

export function addKeyframe(time, image) {
  edit(({ timeline }) => (timeline.keyframes ??= []).push({ time: pictureTime(time), image }));
  $("#pins > :last-child").focus();
}

export function removeSelected() {
  const { list, index } = state.selection;
  edit((draft) => {
    const [gone] = listed(list).splice(index, 1);
    if (list === "events") ripple(draft, gone, gone.start - gone.end);
  });
  const left = $(list === "events" ? "#events" : "#pins").children;
  (left[Math.min(index, left.length - 1)] ?? $("#add-event")).focus({ preventScroll: true });
}

// Ties a form field to the draft, and returns the function that shows a value in it. `set` gets the value and the draft.
export function bind(field, set) {
  field.oninput = () => {
    const value = { number: field.valueAsNumber, checkbox: field.checked }[field.type] ?? field.value;
    const typed = field.type !== "checkbox" && field.tagName !== "SELECT";
    if (!Number.isNaN(value)) edit((draft) => set(value, draft), typed ? field : null);
  };
  field.onblur = () => (state.gesture = null);
  return (value) => (field.type === "checkbox" ? (field.checked = Boolean(value)) : showValue(field, value));
}
