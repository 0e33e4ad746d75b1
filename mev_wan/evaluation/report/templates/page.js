"use strict";
const PAGE_SIZE = 10;
const byId = (id) => document.getElementById(id);
const videosOf = (card) => [...card.querySelectorAll("video")];
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

// Playing. A card's videos may differ in length, so they share a position as a fraction, and restart together.
const visible = new Set();
const startsPaused = matchMedia("(prefers-reduced-motion: reduce)").matches;

function update(card) {
  const paused = card.classList.contains("paused");
  card.querySelector(".toggle").textContent = paused ? "Play" : "Pause";
  const videos = videosOf(card);
  const allEnded = videos.every((video) => video.ended || video.error);
  for (const video of videos) {
    if (visible.has(card)) video.preload = "auto";
    if (paused || !visible.has(card)) video.pause();
    else if (allEnded || !video.ended) video.play().catch(() => {}); // a pause may overtake it
  }
}

function seek(card, fraction) {
  for (const video of videosOf(card)) {
    const go = () => (video.currentTime = Math.min(Math.max(fraction, 0), 0.999) * video.duration);
    if (video.duration) go();
    else video.addEventListener("loadedmetadata", go, { once: true });
  }
  update(card);
}

const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    visible[isIntersecting ? "add" : "delete"](target);
    update(target);
  }
});

function bringToLife(card) {
  card.classList.toggle("paused", startsPaused);
  for (const control of card.querySelectorAll("video, .toggle")) {
    control.onclick = () => (card.classList.toggle("paused"), update(card));
  }
  for (const video of videosOf(card)) {
    video.muted = true;
    video.onended = () => update(card);
    video.onerror = () => {
      const notice = document.createElement("div");
      notice.className = "absent";
      notice.textContent = `Cannot play ${video.getAttribute("src")}. Keep this page in its folder.`;
      video.replaceWith(notice);
      update(card);
    };
  }
  for (const track of card.querySelectorAll(".track")) {
    track.onpointerdown = track.onpointermove = ({ buttons, clientX }) => {
      const box = track.getBoundingClientRect();
      if (buttons === 1) seek(card, (clientX - box.left) / box.width);
    };
  }
  for (const row of card.querySelectorAll(".event")) {
    row.querySelector(".caption").onclick = () => seek(card, Number(row.dataset.start) + 0.001);
  }
  watcher.observe(card);
  return card;
}

(function movePlayheads() {
  for (const card of visible) {
    const fractions = videosOf(card).map((video) => {
      const fraction = video.currentTime / video.duration || 0;
      video.parentNode.querySelector(".playhead").style.left = `${100 * fraction}%`;
      return fraction;
    });
    for (const { classList, dataset } of card.querySelectorAll(".event")) {
      classList.toggle("now", dataset.start <= fractions[0] && fractions[0] < dataset.end);
    }
  }
  requestAnimationFrame(movePlayheads);
})();

// Choosing. Only one page of cards exists at a time, since a browser limits how many players a page may have.
const cases = [...byId("cases").content.children].map((card) => {
  const grades = JSON.parse(card.dataset.grades);
  return { card, grades, known: grades.filter((grade) => grade !== null) };
});
const ORDERS = {
  worst: () => 0, // as they were written
  missing: () => 0,
  best: ({ known }) => (known.length ? -mean(known) : 2),
  spread: ({ known }) => (known.length ? Math.min(...known) - Math.max(...known) : 2),
};
let chosen = [];
let first = 0;

function show() {
  watcher.disconnect();
  visible.clear();
  for (const video of videosOf(byId("shown"))) {
    video.removeAttribute("src");
    video.load(); // frees its decoder now
  }
  const page = chosen.slice(first, first + PAGE_SIZE);
  byId("shown").replaceChildren(...page.map(({ card }) => bringToLife(document.importNode(card, true))));
  byId("position").value = page.length ? `${first + 1}–${first + page.length} of ${chosen.length}` : "None";
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + PAGE_SIZE >= chosen.length;
}

function choose() {
  const order = byId("order").value;
  const words = byId("search").value.trim().toLowerCase();
  const rank = ORDERS[order] ?? (({ grades }) => grades[order] ?? 2);
  chosen = cases
    .filter(({ card }) => order !== "missing" || "missing" in card.dataset)
    .filter((entry) => !words || (entry.text ??= entry.card.textContent.toLowerCase()).includes(words))
    .sort((a, b) => rank(a) - rank(b));
  first = 0;
  show();
}

function turn(pages) {
  first += pages * PAGE_SIZE;
  show();
  byId("videos").scrollIntoView();
}

byId("controls").oninput = choose;
byId("controls").onsubmit = (event) => event.preventDefault();
byId("previous").onclick = () => turn(-1);
byId("next").onclick = () => turn(1);
choose();
