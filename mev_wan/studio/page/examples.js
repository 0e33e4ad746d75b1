// What a newcomer starts from: a first timeline, and for nano, the choices that make up its captions.
import { studio } from "./server.js";

const TOY_SCENE = "a ball on a dark background";
const TOY_PHRASE = [["the"], ["red", "green", "blue", "yellow"], ["ball"], ["moves"], ["left", "right", "up", "down"]];
const TOY_STORY = [TOY_SCENE, "the red ball moves right", "the yellow ball moves up", "the blue ball moves left"];
const STORY = ["A harbour at dawn, in one shot", "A fisherman coils a rope", "He looks up", "Gulls rise from the quay"];
const HUES = { blue: "#3b7df0", yellow: "#dba400", green: "#1fa05a", red: "#e5484d" };
const PALETTE = ["#3b7df0", "#a259e6", "#10a5a5", "#e0519b", "#8fa31e", "#a9714b"];

const isToy = [...TOY_SCENE.split(" "), ...TOY_PHRASE.flat()].every((word) => studio.words?.includes(word));
export const phrase = isToy ? TOY_PHRASE : null;

export function example() {
  const [prompt, ...captions] = isToy ? TOY_STORY : STORY;
  const edge = (n) => (n * Math.max(1, Math.round((10 * studio.sampling.num_frames) / studio.sampling.fps / 3))) / 10;
  return { prompt, events: captions.map((caption, n) => ({ caption, start: edge(n), end: edge(n + 1) })) };
}

// The phrase with `word` in it, and otherwise with the caption's own choices.
export function withWord(caption, word) {
  const wanted = [word, ...caption.toLowerCase().split(/\W+/)];
  return phrase.map((choices) => wanted.find((each) => choices.includes(each)) ?? choices[0]).join(" ");
}

export const newCaption = (index) => phrase?.map((choices) => choices[(index + 2) % choices.length]).join(" ") ?? "";

// A red ball on a blue bar would mislead.
export function hue({ caption }, index) {
  const named = isToy && Object.keys(HUES).find((colour) => caption.includes(colour));
  return named ? HUES[named] : isToy ? "#8a93a3" : PALETTE[index % PALETTE.length];
}
