// The list of cases. The address holds its whole state (the controls and the page in the query, a case in the
// fragment), so Back, Reload and links all work. Only one page of cards exists, as browsers limit a page's videos.
const PAGE_SIZE = 10;
const MAX_PINNED = 0.6; // of the screen's height, for the bar and a case's videos
const byId = (id) => document.getElementById(id);
const controls = ["order", "score", "method", "search"].map(byId);
const cases = [...byId("cases").content.children].map((card) => ({ card, scores: JSON.parse(card.dataset.scores) }));
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const plain = (text) => text.normalize().toLowerCase().replaceAll("’", "'").replace(/\s+/g, " ").trim();
let page = 0;

// What a search sees: the prompt and the captions, and what the judge said of one method, or of all if it is -1.
function textOf(card, method) {
  const own = method < 0 ? "[data-method]" : `[data-method="${method}"]`;
  const parts = card.querySelectorAll(`.asked a, .prompt, .caption, ${own} :is(p, summary)`);
  return [card.id, ...[...parts].map((part) => part.textContent)].map(plain).join("\n");
}

// Words, and phrases in straight or curly quotes. A phrase that is still being typed runs to the end.
function searchTerms() {
  const parts = byId("search").value.split(/["“”]/).map(plain);
  return parts.flatMap((part, index) => (index % 2 ? part : part.split(/[ ,;]/))).filter(Boolean);
}

function chosenCases() {
  const order = byId("order").value;
  const score = byId("score").value || "mean";
  const method = byId("method").selectedIndex - 1;
  const terms = searchTerms();
  const known = (scores) => scores.map((own) => own[score]).filter((value) => value !== undefined);
  function rank({ scores }) {
    const [all, own] = [known(scores), known(method < 0 ? scores : [scores[method]])];
    if (!own.length) return 2; // after every score
    if (order === "spread") return -Math.max(Math.max(...own) - Math.min(...all), Math.max(...all) - Math.min(...own));
    return order === "best" ? -mean(own) : mean(own);
  }
  const missing = method < 0 ? ".missing" : `[data-method="${method}"] .missing`;
  return cases
    .filter(({ card }) => order !== "missing" || card.querySelector(missing))
    .filter((entry) => terms.every((term) => ((entry.texts ??= {})[method] ??= textOf(entry.card, method)).includes(term)))
    .sort((a, b) => rank(a) - rank(b))
    .map(({ card }) => card);
}

function show() {
  const chosen = chosenCases();
  page = clamp(page, 0, Math.max(Math.ceil(chosen.length / PAGE_SIZE) - 1, 0));
  const first = page * PAGE_SIZE;
  const cards = chosen.slice(first, first + PAGE_SIZE);
  const shown = byId("shown");
  if (cards.map(({ id }) => id).join() !== [...shown.children].map(({ id }) => id).join()) {
    for (const card of shown.children) players.get(card).close();
    shown.replaceChildren(...cards.map((card) => new Player(document.importNode(card, true)).card));
  }
  for (const card of shown.children) card.classList.toggle("linked", card.id === linkedId());
  byId("position").value = cards.length ? `${first + 1}–${first + cards.length} of ${chosen.length}` : `0 of ${cases.length}`;
  const lack = searchTerms().length ? `No case matches ${byId("search").value.trim()}.` : "No answer is missing.";
  byId("empty").textContent = cards.length ? "" : lack;
  pinVideos();
  byId("previous").disabled = page === 0;
  byId("next").disabled = first + PAGE_SIZE >= chosen.length;
}

// A case's videos stay under the bar while its events scroll by, if that leaves room to read them. The styles need both
// heights, to keep whatever has the focus out from under them.
function pinVideos() {
  const bar = byId("controls").offsetHeight;
  byId("list").style.setProperty("--bar", `${bar}px`);
  for (const card of byId("shown").children) {
    const height = card.firstElementChild.offsetHeight;
    const fits = card.classList.toggle("pinned", bar + height <= MAX_PINNED * innerHeight);
    card.style.setProperty("--pinned", `${fits ? height : 0}px`);
  }
}

function linkedId() {
  return new URLSearchParams(`id=${location.hash.slice(1)}`).get("id"); // decodes, and never throws
}

function address(fragment) {
  const query = new URLSearchParams(controls.filter(({ value }) => value).map(({ id, value }) => [id, value]));
  if (page) query.set("page", page + 1);
  return Object.assign(new URL(location), { search: query, hash: fragment });
}

function readAddress() {
  const query = new URLSearchParams(location.search);
  for (const control of controls) {
    control.value = query.get(control.id) ?? "";
    if (control.selectedIndex < 0) control.value = ""; // such as a method that the report no longer has
  }
  page = (parseInt(query.get("page")) || 1) - 1;
  const linked = cases.find(({ card }) => card.id === linkedId())?.card;
  if (linked) {
    if (!chosenCases().includes(linked)) byId("controls").reset();
    page = Math.floor(chosenCases().indexOf(linked) / PAGE_SIZE);
  }
  show();
  // On a return to this entry of the history, the browser restores where the reader had scrolled to.
  if (linked && !history.state) byId(linked.id).scrollIntoView();
  history.replaceState({}, "", address(location.hash));
}

function go(newPage, typing = false) {
  page = newPage;
  history[typing && history.state?.typing ? "replaceState" : "pushState"]({ typing }, "", address("#list"));
  show();
  byId("list").scrollIntoView();
}

byId("controls").oninput = ({ target }) => go(0, target.id === "search");
byId("controls").onsubmit = (event) => event.preventDefault();
byId("previous").onclick = () => go(page - 1);
byId("next").onclick = () => go(page + 1);
onpopstate = readAddress;
onresize = pinVideos;
new ResizeObserver(pinVideos).observe(byId("list"));
for (const card of document.querySelectorAll("article")) new Player(card);
readAddress();
