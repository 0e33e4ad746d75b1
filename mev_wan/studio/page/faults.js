// Showing the library's message beside its cause. The message opens with the place, such as "event 2: ".
import { $ } from "./dom.js";
import { shortened } from "./server.js";
import { listed, onRender, state } from "./state.js";

const MARGIN = 8; // pixels

// The element that a message is about, if there is one, with its name and the rest of the message.
export function locate(message) {
  const text = shortened(message);
  const [place = "", list, number] = text.match(/^(?:(event|keyframe) (\d+)|the prompt): /) ?? [];
  const sent = listed("keyframes").toSorted((a, b) => a.time - b.time);
  const picture = list === "keyframe" ? sent[number - 1] : sent.find(({ image }) => message.includes(`${image}: `));
  const isReference = listed("references").some((image) => text.includes("references") || message.includes(`${image}: `));
  const causes = [
    [`event ${number}`, list === "event" && $("#events").children[number - 1]],
    ["the picture", $("#pins").children[listed("keyframes").indexOf(picture)]],
    ["the scene", place && !list && $("#prompt")],
    ["the references", isReference && $("#subjects")],
    ["the seed", text.startsWith("`seeds`") && $("#seeds")],
  ];
  const [name, cause] = causes.find(([, found]) => found) ?? [];
  return { name, cause, text: cause ? text.slice(place.length) : text };
}

function showFault() {
  const [callout, { cause, text }] = [$("#callout"), locate(state.fault ?? "")];
  for (const marked of document.querySelectorAll("[aria-invalid]")) marked.ariaInvalid = null;
  callout.hidden = !cause;
  if (!cause) return;
  cause.ariaInvalid = true;
  if (callout.textContent !== text) callout.textContent = text;
  const [box, { offsetWidth, offsetHeight, style }] = [cause.getBoundingClientRect(), callout];
  const left = Math.max(MARGIN, Math.min(box.left - MARGIN, document.body.clientWidth - offsetWidth - MARGIN));
  const above = cause.id !== "prompt" && !(cause.matches(".bar") && cause.offsetTop); // so that it hides no event
  callout.classList.toggle("above", above);
  style.left = `${left}px`;
  style.top = `${above ? box.top - offsetHeight - MARGIN : box.bottom + MARGIN}px`;
  style.setProperty("--arrow", `${box.left - left + Math.min(box.width / 2, 24)}px`);
}

export function watchFaults() {
  onRender(showFault);
  addEventListener("scroll", showFault, true);
}
