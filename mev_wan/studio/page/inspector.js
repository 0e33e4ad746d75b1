// The fields of the scene and its references, and of the selected event or picture.
import { $, element, fileName, whenChanged } from "./dom.js";
import { bind, pictureTime, removeSelected, setEnd } from "./edits.js";
import { hue, phrase, withWord } from "./examples.js";
import { mediaUrl, shortened, studio } from "./server.js";
import { currentTake, edit, listed, onRender, selected, state } from "./state.js";

const event = () => selected("events");
const pictureName = (path) => fileName(path).replace(/-[0-9a-f]{12}\./, "."); // without an upload's hash

function splitLora(text = "") {
  const [, path = text, scale = 1] = text.match(/^(.*\.safetensors):([^:\\/]+)$/) ?? [];
  return { path, scale: Number(scale) };
}

function setLora(change) {
  const { path, scale } = { ...splitLora(event().lora), ...change };
  event().lora = path ? (scale === 1 ? path : `${path}:${scale}`) : undefined;
}

const show = {
  prompt: bind($("#prompt"), (text, { timeline }) => (timeline.prompt = text)),
  ripple: bind($("#ripple"), (on, draft) => (draft.ripple = on)),
  caption: bind($("#caption"), (text) => (event().caption = text)),
  start: bind($("#start"), (time) => (event().start = time)),
  end: bind($("#end"), (time, draft) => setEnd(draft, event(), time)),
  weight: bind($("#weight"), (weight) => (event().weight = weight)),
  lora: bind($("#lora"), (path) => setLora({ path })),
  scale: bind($("#scale"), (scale) => setLora({ scale })),
  again: bind($("#again"), (on) => (event().again = on || undefined)),
  time: bind($("#time"), (time) => (selected("keyframes").time = pictureTime(time))),
};

const listLoras = whenChanged((paths) => {
  const options = paths.map((path) => new Option(fileName(path).replace(".safetensors", ""), path));
  $("#lora").replaceChildren(new Option("None", ""), ...options);
  $("#lora").disabled = !paths.length;
  $("#no-loras").hidden = paths.length > 0;
});

function wordButton(word) {
  return element("button", { onclick: () => edit(() => (event().caption = withWord(event().caption, word))) }, word);
}

if (phrase) {
  const rows = phrase.filter((words) => words.length > 1).map((words) => element("div", {}, ...words.map(wordButton)));
  $("#words").append(...rows, element("small", {}, `${fileName(studio.model)} is a toy, and knows only these captions.`));
} else if (studio.words) {
  $("#words").append(element("small", {}, `This model knows only: ${studio.words.join(" ")}`));
}

function showEvent({ caption, start, end, weight = 1, lora, again }) {
  const { path, scale } = splitLora(lora);
  listLoras([...new Set([...studio.loras, path])].filter(Boolean));
  for (const [name, value] of Object.entries({ caption, start, end, weight, lora: path, scale, again })) show[name](value);
  $("#event h2").textContent = `Event ${state.selection.index + 1}`;
  $("#event").style.setProperty("--hue", hue(event(), state.selection.index));
  $("#scale").disabled = !path;
  $("#again").disabled = !currentTake() || !state.draft.keep || studio.refusals.edit;
  $("#again").parentNode.title = studio.refusals.edit ?? "Make this event's frames again, and keep the others";
  const words = caption.split(/\W+/);
  for (const button of $("#words").querySelectorAll("button")) button.ariaPressed = words.includes(button.textContent);
}

function showKeyframe({ time, image }) {
  show.time(time);
  $("#keyframe small").textContent = pictureName(image);
  if ($("#keyframe img").getAttribute("src") !== mediaUrl(image)) $("#keyframe img").src = mediaUrl(image);
}

function referenceButton(image, index) {
  const onclick = () => {
    edit(() => listed("references").splice(index, 1));
    ($("#subjects button") ?? $("#prompt")).focus();
  };
  const title = `Remove ${pictureName(image)}`;
  return element("button", { onclick, title, ariaLabel: title }, element("img", { src: mediaUrl(image), alt: "" }));
}

const showReferences = whenChanged((images) => $("#subjects").replaceChildren(...images.map(referenceButton)));
$("#add-reference").disabled = studio.refusals.references;
$("#references small").textContent = shortened(studio.refusals.references ?? "Pictures of a subject to keep the same.");

for (const button of document.querySelectorAll(".delete")) button.onclick = removeSelected;

onRender(() => {
  const keyframe = selected("keyframes");
  show.prompt(state.draft.timeline.prompt);
  show.ripple(state.draft.ripple);
  showReferences(listed("references"));
  $("#event").hidden = !event();
  $("#keyframe").hidden = !keyframe;
  $("#unselected").hidden = Boolean(event() || keyframe);
  if (event()) showEvent(event());
  if (keyframe) showKeyframe(keyframe);
});
