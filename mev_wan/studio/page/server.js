// Calls to the studio's server. A refusal arrives as an Error in the library's words.
import { fileName } from "./dom.js";

export async function call(path, body, method = body ? "POST" : "GET") {
  let answer;
  try {
    const reply = await fetch(`api/${path}`, { method, body: body instanceof Blob ? body : JSON.stringify(body) });
    answer = reply.ok ? await reply.json() : { fault: `The studio failed (${reply.status}). Its terminal says why.` };
  } catch {
    throw new Error("The studio has stopped. Your edit is kept: start it again to go on.");
  }
  if (answer.fault) throw new Error(answer.fault);
  return answer;
}

export const mediaUrl = (name) => `api/media?${new URLSearchParams({ name })}`;

// The model, what it refuses, the folder, and the takes and LoRAs in it.
export const studio = await call("studio");

// A message without the parts of paths that the user knows already.
export const shortened = (message) =>
  message
    .replace(/^timeline 1: /, "")
    .replaceAll(`${studio.folder}/`, "")
    .replace(studio.model, () => fileName(studio.model));
