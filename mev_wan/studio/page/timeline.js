// Drawing the timeline: the ruler, the take's frames, the spans to make, the events and the pictures.
import { $, element, fileName, percent, resize, seconds, span, whenChanged } from "./dom.js";
import { addEvent, bind, onGrid } from "./edits.js";
import { hue } from "./examples.js";
import { aspect, framesOf } from "./frames.js";
import { makeMovable, scale, timeAt } from "./gestures.js";
import { mediaUrl, shortened, studio } from "./server.js";
import { playedLength } from "./stage.js";
import { currentTake, duration, listed, onRender, render, select, selected, state } from "./state.js";

const LEAST_SCALE = 64; // pixels a second; a longer timeline scrolls
const MAX_WIDTH = 16000;
const TICK_SPACING = 56;
const MAX_FRAMES = 60;

const at = (time) => percent(time / scale.seconds);
const over = (start, end) => ({ left: at(start), width: at(Math.max(0, end - start)) });

const drawRuler = whenChanged((length, width) => {
  const least = (TICK_SPACING * length) / width;
  const step = [1, 2.5, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(least))).find((each) => each >= least);
  const times = Array.from({ length: Math.ceil(length / step - 0.5) }, (_, n) => n * step);
  $("#ruler").replaceChildren(...times.map((time) => element("span", { style: { left: at(time) } }, seconds(time))));
});

let strip = {};

// The frames that will be kept are drawn where they will be.
const drawFilm = whenChanged(async (take, runs, length, width) => {
  const canvas = $("#film canvas");
  const [height, played] = [canvas.clientHeight, playedLength()];
  const count = take && Math.min(MAX_FRAMES, Math.ceil(((played / length) * width) / height / aspect(take)));
  const key = JSON.stringify([take?.name, take?.time, count]);
  const mine = (strip = { key, frames: strip.key === key ? strip.frames : take && framesOf(take, count) });
  const frames = await mine.frames;
  if (mine !== strip) return;
  const context = Object.assign(canvas, { width, height }).getContext("2d");
  for (const [start, end, shift] of frames ? runs : []) {
    const [from, to] = [frames.width / played, width / length];
    const source = [(start - shift) * from, 0, (end - start) * from, frames.height];
    context.drawImage(frames, ...source, start * to, 0, (end - start) * to, height);
  }
});

function makeBar(index) {
  const field = element("textarea", { tabIndex: -1, placeholder: "What happens?", ariaLabel: "Caption", spellcheck: false });
  const grips = ["start", "end"].map((part) => element("i", { dataset: { part } }));
  const bar = element("div", { className: "bar", role: "group" }, field, element("small"), ...grips);
  bar.showCaption = bind(field, (caption, { timeline }) => (timeline.events[index].caption = caption));
  return makeMovable(bar, "events", index);
}

function drawEvents() {
  const events = listed("events");
  const [bars, laneEnds] = [resize($("#events"), events.length, makeBar), []];
  for (const [index, event] of [...events.entries()].sort(([, a], [, b]) => a.start - b.start)) {
    const { caption, start, end, weight = 1, lora } = event;
    const [bar, lane] = [bars[index], [...laneEnds, -Infinity].findIndex((until) => until <= start)];
    laneEnds[lane] = Math.max(end, start);
    Object.assign(bar.style, over(start, end));
    bar.style.setProperty("--lane", lane);
    bar.style.setProperty("--hue", hue(event, index));
    bar.classList.toggle("selected", event === selected("events"));
    bar.ariaLabel = `Event ${index + 1}, ${span(start, end)}: ${caption}`;
    bar.showCaption(caption);
    const details = [span(start, end), weight !== 1 && `×${weight}`, lora && fileName(lora).replace(".safetensors", "")];
    $("small", bar).textContent = details.filter(Boolean).join(" · ");
  }
  $("#events").style.setProperty("--lanes", Math.max(1, laneEnds.length));
}

function makePin(index) {
  const picture = element("img", { alt: "", draggable: false });
  return makeMovable(element("div", { className: "pin", role: "group" }, picture), "keyframes", index);
}

function drawPictures() {
  const [keyframes, { first, middle, last }] = [listed("keyframes"), studio.refusals];
  for (const [index, pin] of resize($("#pins"), keyframes.length, makePin).entries()) {
    const { time, image } = keyframes[index];
    pin.style.left = at(time);
    pin.classList.toggle("selected", keyframes[index] === selected("keyframes"));
    pin.ariaLabel = pin.title = `Picture at ${seconds(time)} s: ${fileName(image)}`;
    if (pin.firstChild.getAttribute("src") !== mediaUrl(image)) pin.firstChild.src = mediaUrl(image);
  }
  const hint = keyframes.length ? "" : "Drop a picture here, and the video will pass through it";
  $("#pictures p").textContent = shortened(middle ?? hint);
  $("#pictures").classList.toggle("refused", Boolean(first && middle && last));
  Object.assign($("#add-picture"), { disabled: first && middle && last, title: middle ?? "At the playhead" });
}

onRender(() => {
  const [take, { kept = [], made = [] }] = [currentTake(), state.plan ?? {}];
  const longest = Math.max(duration(state.draft.timeline), playedLength(), ...listed("keyframes").map((each) => each.time));
  if (!scale.held) scale.seconds = Math.ceil(2 * (longest + Math.max(0.4, longest / 12))) / 2;
  $("#sheet").style.minWidth = `${Math.min(MAX_WIDTH, scale.seconds * LEAST_SCALE)}px`;
  const width = Math.max(1, $("#sheet").clientWidth);
  drawRuler(scale.seconds, width);
  drawFilm(take, kept.length ? kept : [[0, playedLength(), 0]], scale.seconds, width);
  $("#film p").hidden = Boolean(take);
  $(".track").style.width = at(playedLength());
  $("#made").replaceChildren(...made.map((each) => element("div", { style: over(...each) }, element("b", {}, "new"))));
  drawEvents();
  drawPictures();
});

addEventListener("resize", () => render());
$("#add-event").onclick = () => addEvent();
$("#events").onclick = ({ target }) => target.id === "events" && select(null);
$("#events").ondblclick = ({ target, clientX }) => target.id === "events" && addEvent(onGrid(timeAt(clientX)));
