// Puts the page together, and handles the keys that work anywhere on it.
import { $, fileName } from "./dom.js";
import { watchFaults } from "./faults.js";
import { call, studio } from "./server.js";
import { togglePlay } from "./stage.js";
import { onRender, redo, render, report, state, undo } from "./state.js";
import { generate } from "./generate.js";
import "./files.js";
import "./inspector.js";
import "./timeline.js";

$("#undo").onclick = undo;
$("#redo").onclick = redo;

document.onkeydown = (event) => {
  const [key, command] = [event.key.toLowerCase(), (event.ctrlKey || event.metaKey) && !event.altKey];
  if (command && key === "z") (event.shiftKey ? redo : undo)();
  else if (command && key === "y") redo();
  else if (command && key === "enter") generate();
  else if (key === " " && event.target.matches("body, .bar, .pin")) togglePlay();
  else return;
  event.preventDefault();
};

// Another tab, a command or the user may have changed the folder meanwhile.
addEventListener("focus", async () => {
  const before = studio.takes;
  const now = await call("studio").catch(report);
  if (!now || studio.takes !== before) return; // a video has arrived since, which this answer may lack
  Object.assign(studio, now, { readAt: Date.now() });
  render({ notice: state.notice?.text.startsWith("The studio has stopped") ? null : state.notice });
});

onRender(() => {
  const { width, height, fps } = studio.sampling;
  const textContent = `${fileName(studio.model)} · ${width}×${height} · ${fps} fps`;
  Object.assign($("#model"), { textContent, title: `Videos are kept in ${studio.folder}` });
  $("#undo").disabled = !state.past.length;
  $("#redo").disabled = !state.future.length;
});

watchFaults(); // last, as it measures what the others have drawn
render();
