// Rows of a take's frames, for the filmstrip and the history. They are drawn one at a time, to spare the playing video.
import { element } from "./dom.js";
import { mediaUrl } from "./server.js";

const [HEIGHT, GAP] = [96, 3];
const HEAD_START = 300; // milliseconds, in which a new video starts to play
let queue = Promise.resolve();

export const aspect = ({ size: [height, width] }) => width / height;

// Resolves to a canvas of `count` evenly spaced frames. It is blank if the video cannot be played.
export function framesOf(take, count) {
  const width = Math.max(1, Math.round(HEIGHT * Math.min(aspect(take), 3)));
  const canvas = element("canvas", { width: width * count, height: HEIGHT });
  const video = element("video", { muted: true, preload: "auto" });
  const after = (event, change) =>
    new Promise((resolve, reject) => Object.assign(video, { [`on${event}`]: resolve, onerror: reject }, change));
  const delay = new Promise((resolve) => setTimeout(resolve, HEAD_START));

  async function draw() {
    await delay;
    await after("loadeddata", { src: mediaUrl(take.name) });
    for (let index = 0; index < count; index++) {
      await after("seeked", { currentTime: ((index + 0.5) / count) * video.duration });
      canvas.getContext("2d").drawImage(video, index * width + GAP / 2, 0, width - GAP, HEIGHT);
    }
  }

  function release() {
    video.removeAttribute("src");
    video.load();
    return canvas;
  }

  return (queue = queue.then(draw).then(release, release));
}
