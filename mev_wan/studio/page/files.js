// Files in and out: timelines, records and pictures, by button or by dropping them.
import { $, element } from "./dom.js";
import { addKeyframe, onGrid } from "./edits.js";
import { timeAt } from "./gestures.js";
import { call, studio } from "./server.js";
import { playheadTime } from "./stage.js";
import { edit, isSame, openTake, render, report, selected, timelineFile } from "./state.js";

async function upload(kind, file) {
  if (file.size > studio.maxUpload) throw new Error(`${file.name} is over the limit of ${studio.maxUpload >> 20} MiB.`);
  return call(`${kind}?${new URLSearchParams({ name: file.name })}`, file);
}

async function importTimeline(file) {
  const { timeline, seed, count } = await upload("timeline", file);
  const take = studio.takes.find((each) => seed && each.seed === seed && isSame(each.timeline, timeline));
  if (take) return openTake(take);
  edit((draft) => Object.assign(draft, { timeline, take: undefined, compare: false, seeds: seed ?? draft.seeds }));
  const record = seed ? " Its video is not in this folder, so Generate uses its seed with the studio's settings." : "";
  render({ notice: { text: `Opened ${count > 1 ? `the first of ${count} timelines in ` : ""}${file.name}.${record}` } });
}

async function addPicture(file, time) {
  const { first, middle, last } = studio.refusals;
  if (first && middle && last) throw new Error(middle);
  addKeyframe(onGrid(time), await upload("picture", file));
}

async function replacePicture(file) {
  const keyframe = selected("keyframes");
  const image = await upload("picture", file);
  edit(() => (keyframe.image = image));
}

async function addReference(file) {
  const image = await upload("picture", file);
  edit(({ timeline }) => (timeline.references ??= []).push(image));
}

function choose(input, use) {
  input.onchange = () => input.files[0] && use(input.files[0]).catch(report);
  input.value = "";
  input.click();
}

$("#import").onclick = () => choose($("#timeline-file"), importTimeline);
$("#replace").onclick = () => choose($("#picture-file"), replacePicture);
$("#add-reference").onclick = () => choose($("#picture-file"), addReference);
$("#add-picture").onclick = () => {
  const time = playheadTime();
  choose($("#picture-file"), (file) => addPicture(file, time));
};

$("#export").onclick = () => {
  const href = URL.createObjectURL(new Blob([`${JSON.stringify(timelineFile(), null, 2)}\n`]));
  element("a", { href, download: "timeline.json" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
};

const dropTime = ({ target, clientX }) => (target.closest?.("#timeline") ? timeAt(clientX) : playheadTime());

document.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  $("#pictures").classList.add("dropping");
  $("#pictures").style.setProperty("--drop", `${event.clientX - $("#pictures").getBoundingClientRect().left}px`);
};
document.ondragleave = () => $("#pictures").classList.remove("dropping");
document.ondrop = async (event) => {
  const [files, time] = [[...event.dataTransfer.files], dropTime(event)];
  if (files.length) event.preventDefault();
  $("#pictures").classList.remove("dropping");
  for (const [index, file] of files.entries()) {
    await (file.type.startsWith("image/") ? addPicture(file, time + index / 2) : importTimeline(file)).catch(report);
  }
};
