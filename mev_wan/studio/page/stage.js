// The video, or several seeds side by side, under the report's player.
import { $, element, whenChanged } from "./dom.js";
import { aspect } from "./frames.js";
import { mediaUrl } from "./server.js";
import { currentTake, duration, edit, onRender, state } from "./state.js";
import { siblings, title } from "./takes.js";

let player;

// The playhead runs over the take that is on screen, which may be shorter than the draft.
export const playedLength = () => duration((currentTake() ?? state.draft).timeline);
export const playheadTime = () => player.position * playedLength();
export const togglePlay = () => currentTake() && player.toggle();
export const pause = () => player.paused || player.toggle();

function showClock() {
  $("#clock b").textContent = playheadTime().toFixed(2);
  $("#clock span").textContent = `/ ${playedLength().toFixed(2)} s`;
}

class StagePlayer extends Player {
  tick() {
    super.tick();
    showClock();
  }
}

function screen(take, several) {
  const choose = () => edit((draft) => Object.assign(draft, { take: take.name, compare: false }));
  const label = several ? element("button", { onclick: choose }, `Choose seed ${take.seed}`) : title(take.name);
  const video = element("video", { src: mediaUrl(take.name), preload: "none", playsInline: true });
  return element("figure", {}, element("div", {}, video), element("figcaption", {}, label));
}

const show = whenChanged((takes) => {
  player?.close();
  $("#screens").replaceChildren(...takes.map((take) => screen(take, takes.length > 1)));
  const { events = [] } = takes[0]?.timeline ?? {};
  const share = (time) => time / duration({ events });
  const cues = events.map(({ caption, start, end }) =>
    element("span", { dataset: { start: share(start), end: share(end) } }, caption),
  );
  $("#subtitles").replaceChildren(...cues);
  $("#empty").hidden = takes.length > 0;
  $(".toggle").disabled = !takes.length;
  player = new StagePlayer($("main"));
  if (!takes.length) pause();
  arrange();
});

// Chooses the number of columns that shows the videos largest.
function arrange() {
  const { clientWidth, clientHeight, children, style } = $("#screens");
  if (!children.length) return;
  const [shape, label] = [aspect(currentTake()), children.length > 1 ? children[0].lastChild.offsetHeight : 0];
  const widths = [...children].map((_, n) =>
    Math.min(clientWidth / (n + 1), (clientHeight / Math.ceil(children.length / (n + 1)) - label) * shape),
  );
  const best = Math.max(...widths);
  style.gridTemplateColumns = `repeat(${widths.indexOf(best) + 1}, ${Math.floor(best)}px)`;
  style.setProperty("--shape", shape);
}

new ResizeObserver(arrange).observe($("#screens"));
$("#compare").onclick = () => edit((draft) => (draft.compare = true));

onRender(() => {
  const take = currentTake();
  const group = take ? siblings(take) : [];
  show(state.draft.compare || !take ? group : [take]);
  showClock();
  const textContent = `Compare ${group.length} seeds`;
  Object.assign($("#compare"), { hidden: state.draft.compare || group.length < 2, textContent });
});
