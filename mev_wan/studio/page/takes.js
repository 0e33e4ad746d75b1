// The history: each video in the folder that has a record, and what it came from.
import { $, element, percent, whenChanged } from "./dom.js";
import { hue } from "./examples.js";
import { aspect, framesOf } from "./frames.js";
import { shortened, studio } from "./server.js";
import { duration, findTake, newestFirst, onRender, openTake, state } from "./state.js";

const SIDE_BY_SIDE = 8;
const cards = new Map();

const stem = (name) => name.replace(/(-seed\d+)?\.mp4$/, "");
export const title = (name) => stem(name).replace(/^take-0*(\d+)$/, "Take $1");

// The seeds that were made together with this one.
export function siblings(take) {
  const story = JSON.stringify(take.timeline);
  const all = studio.takes.filter((each) => stem(each.name) === stem(take.name) && JSON.stringify(each.timeline) === story);
  const first = all.sort((a, b) => a.seed - b.seed).indexOf(take);
  return all.splice(first - (first % SIDE_BY_SIDE), SIDE_BY_SIDE);
}

const sourceTitle = (name) => title(name) + (name.match(/-seed(\d+)\.mp4$/)?.[1].replace(/.+/, " (seed $&)") ?? "");

const watcher = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    watcher.unobserve(target);
    const count = Math.min(8, Math.max(1, Math.round(5 / aspect(target.take))));
    framesOf(target.take, count).then((canvas) => $(".poster", target).append(canvas));
  }
});

function card(take) {
  const heading = element("b", {}, title(take.name));
  const note = (text) => element("small", {}, text);
  if (take.error) return element("button", { className: "take", disabled: true }, heading, note(shortened(take.error)));
  const length = duration(take.timeline);
  const stripes = take.timeline.events.map((event, index) => {
    const place = { left: percent(event.start / length), width: percent((event.end - event.start) / length) };
    return element("i", { style: { ...place, background: hue(event, index) } });
  });
  const made = element(
    "button",
    { className: "take", title: take.name, take, onclick: () => openTake(findTake(take.name)) },
    element("span", { className: "poster" }),
    element("span", { className: "stripes" }, ...stripes),
    heading,
    element("small", { className: "source" }, take.source && `from ${sourceTitle(take.source)}`),
    note(`seed ${take.seed}`),
  );
  watcher.observe(made);
  return made;
}

const key = (take) => `${take.time} ${take.name}`;

const list = whenChanged(() => {
  const takes = newestFirst();
  for (const take of takes) if (!cards.has(key(take))) cards.set(key(take), card(take));
  $("#takes").replaceChildren(...takes.map((take) => cards.get(key(take))));
  $("#history .note").hidden = takes.length > 0;
  $("#takes").scrollTo(0, 0);
});

onRender(() => {
  list(studio.takes.map(key).sort());
  for (const each of $("#takes").children) each.ariaCurrent = each.take && each.title === state.draft.take ? "true" : null;
});
