"use strict";
// Playing a card's videos in step. They may differ in length, so a position is a fraction of each one. The longest is
// the clock, and the others are slowed to end with it.
//
// `new Player(card)` starts it, and `close()` ends it. It needs player.css, and nothing of the report. The card holds:
//   figure                   a figcaption and a video, and under it any .track
//   .track > .playhead       a timeline to drag on
//   .toggle                  the button that plays and pauses
//   [data-start][data-end]   anything that gets the class "now" within that span; a click on a .caption seeks to it
const END = 0.999; // a video that is played from its very end starts again
const KEY_STEP = 0.02;
const MAX_DRIFT = 0.25; // seconds; less is made up by changing speed, as a seek stalls the picture
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const players = new Map();

class Player {
  paused = matchMedia("(prefers-reduced-motion: reduce)").matches;
  visible = false;
  dragging = false;
  position = 0;
  clock = null; // set once every video has loaded
  loading = new AbortController();

  constructor(card) {
    this.card = card;
    for (const control of this.all("video, .toggle")) control.onclick = () => this.toggle();
    for (const caption of this.all(".caption")) caption.onclick = () => this.showEvent(caption);
    for (const { parentNode: track } of this.all(".playhead")) this.makeSlider(track);
    players.set(card, this);
    watcher.observe(card);
    this.update();
  }

  all(selector) {
    return [...this.card.querySelectorAll(selector)];
  }

  makeSlider(track) {
    Object.assign(track, { tabIndex: 0, role: "slider", ariaLabel: "Position in the videos, in percent" });
    const follow = ({ clientX }) => {
      const box = track.getBoundingClientRect();
      if (this.dragging) this.seek((clientX - box.left) / box.width);
    };
    track.onpointerdown = (event) => {
      this.dragging = event.button === 0;
      if (this.dragging) track.setPointerCapture(event.pointerId); // so the drag stays on this timeline past its ends
      follow(event);
    };
    track.onpointermove = follow;
    track.onlostpointercapture = () => ((this.dragging = false), this.update());
    track.onkeydown = (event) => {
      const step = { ArrowLeft: -KEY_STEP, ArrowRight: KEY_STEP, Home: -1, End: 1 }[event.key];
      if (event.altKey || event.ctrlKey || event.metaKey || !(step || event.key === " ")) return;
      event.preventDefault();
      if (step) this.seek(this.position + step);
      else this.toggle();
    };
  }

  async load() {
    await Promise.all(this.all("video").map((video) => this.loadOne(video)));
    if (this.loading.signal.aborted) return;
    const videos = this.all("video");
    this.clock = videos.toSorted((a, b) => b.duration - a.duration)[0];
    if (!this.clock) return;
    this.clock.onended = () => this.seek(0);
    for (const video of videos.filter((video) => this.rate(video) < 0.98)) {
      const note = Object.assign(document.createElement("small"), { textContent: ` at ${this.rate(video).toFixed(2)}× speed` });
      video.closest("figure").querySelector("figcaption").append(note);
    }
    this.seek(this.position);
  }

  async loadOne(video) {
    const name = video.getAttribute("src");
    try {
      // Seeking needs range requests, which servers such as Python's http.server lack. A whole copy needs none.
      if (location.protocol !== "file:") {
        const reply = await fetch(name, { signal: this.loading.signal });
        video.src = URL.createObjectURL(await reply.blob());
      }
      await new Promise((resolve, reject) => {
        Object.assign(video, { muted: true, preload: "auto", onloadeddata: resolve, onerror: reject });
        video.load();
      });
    } catch {
      const textContent = `Cannot play ${name}. Keep this page in its folder.`;
      video.replaceWith(Object.assign(document.createElement("div"), { className: "absent", textContent }));
    }
  }

  rate(video) {
    return video.duration / this.clock.duration;
  }

  get playing() {
    return this.visible && !this.paused && !this.dragging;
  }

  toggle() {
    this.paused = !this.paused;
    this.seek(this.position);
  }

  showEvent(caption) {
    this.seek(Number(caption.dataset.start) + 0.001);
    (caption.closest("figure") ?? this.card).querySelector("video")?.scrollIntoView({ block: "nearest" });
  }

  seek(position) {
    this.position = clamp(position, 0, END);
    if (this.clock) for (const video of this.all("video")) video.currentTime = this.position * video.duration;
    this.update();
  }

  update() {
    this.card.querySelector(".toggle").textContent = this.paused ? "Play" : "Pause";
    if (this.visible) this.loaded ??= this.load();
    animate();
    for (const video of this.clock ? this.all("video") : []) {
      if (this.playing) video.play().catch(() => {}); // a pause may overtake it
      else video.pause();
    }
  }

  tick() {
    if (this.clock && this.playing && !this.clock.seeking) {
      this.position = this.clock.currentTime / this.clock.duration;
      for (const video of this.all("video").filter((video) => video !== this.clock && !video.seeking)) {
        const behind = this.position * video.duration - video.currentTime;
        if (Math.abs(behind) > MAX_DRIFT) video.currentTime += behind;
        const speedUp = Math.abs(behind) < 0.02 ? 1 : 1 + Math.sign(behind) / 4;
        video.playbackRate = clamp(this.rate(video) * speedUp, 1 / 16, 16); // browsers refuse any other
        if (video.paused && !video.ended) video.play().catch(() => {});
      }
    }
    for (const playhead of this.all(".playhead")) {
      playhead.style.left = `${100 * this.position}%`;
      playhead.parentNode.ariaValueNow = Math.round(100 * this.position);
    }
    for (const { classList, dataset } of this.all("[data-start]")) {
      classList.toggle("now", dataset.start <= this.position && this.position < dataset.end);
    }
  }

  close() {
    this.loading.abort();
    watcher.unobserve(this.card);
    players.delete(this.card);
    for (const video of this.all("video")) {
      URL.revokeObjectURL(video.src);
      video.removeAttribute("src");
      video.load(); // frees its decoder now
    }
  }
}

const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries.filter(({ target }) => players.has(target))) {
    Object.assign(players.get(target), { visible: isIntersecting }).update();
  }
});

// Frames are asked for only while something plays, so a paused page leaves the processor alone.
let nextFrame = 0;
function animate() {
  nextFrame ||= requestAnimationFrame(() => {
    nextFrame = 0;
    for (const player of players.values()) if (player.visible) player.tick();
    if ([...players.values()].some((player) => player.playing)) animate();
  });
}
