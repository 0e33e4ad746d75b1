// Asking the library what the draft would make, and having it made.
import { $, element, span, whenChanged } from "./dom.js";
import { bind } from "./edits.js";
import { locate } from "./faults.js";
import { call, shortened, studio } from "./server.js";
import { pause } from "./stage.js";
import { currentTake, edit, isSame, listed, onRender, render, report, state, timelineFile } from "./state.js";
import { title } from "./takes.js";

const PLAN_DELAY = 150; // milliseconds without an edit
const JOB = `job ${studio.folder}`; // kept for this tab alone, which goes on following it after a reload
let timer;
let job = JSON.parse(sessionStorage[JOB] ?? null);

const source = () => (state.draft.keep && !studio.refusals.edit ? currentTake() : undefined);
const chosenSeeds = () => state.draft.seeds.trim();

function request() {
  const next = 1 + Math.max(0, ...studio.takes.map((take) => Number(take.seed)).filter((seed) => seed < 1e9));
  const redo = listed("events").flatMap((event, index) => (event.again && source() ? [index + 1] : []));
  const seeds = chosenSeeds() || `${next}-${next + state.draft.count - 1}`;
  return { timeline: timelineFile(), seeds, from_video: source()?.name, redo: redo.join() || undefined };
}

const isUnedited = () => currentTake() && !request().redo && isSame(state.draft.timeline, currentTake().timeline);

const planSoon = whenChanged((draft) => {
  clearTimeout(timer);
  const mine = (timer = setTimeout(async () => {
    const [plan, fault] = await call("plan", draft).then(
      (answer) => [answer, null],
      (error) => [null, error.message],
    );
    // With no edit there is no span to mark.
    if (mine === timer) render({ plan: plan && (isUnedited() || !currentTake()) ? { ...plan, made: [] } : plan, fault });
  }, PLAN_DELAY));
});

export async function generate() {
  if (job) return;
  pause(); // the model may need the same processor
  clearTimeout(timer);
  job = { take: state.draft.take, share: 0 };
  render({ notice: null });
  await follow(call("start", request()));
}

async function follow(started) {
  try {
    job.key = await started;
    sessionStorage[JOB] = JSON.stringify(job);
    let answer;
    while (!(answer = await call(`jobs/${job.key}`, undefined, job.cancelled ? "DELETE" : "GET")).takes) {
      job.share = answer.share;
      showStatus();
    }
    finish(answer);
  } catch (error) {
    report(error);
  }
  job = null;
  studio.readAt = Date.now(); // so that the draft is planned again
  sessionStorage.removeItem(JOB);
  render();
}

function finish({ takes, error }) {
  studio.takes = [...takes, ...studio.takes.filter(({ name }) => !takes.some((take) => take.name === name))];
  // Someone who has opened another take meanwhile stays with it.
  if (takes.length && state.draft.take === job.take) {
    state.plan = null;
    edit((draft) => {
      Object.assign(draft, { take: takes[0].name, compare: takes.length > 1 });
      for (const event of draft.timeline.events) delete event.again;
    });
  }
  if (error && job.cancelled) state.notice = { text: "Cancelled." };
  else if (error && locate(error).cause) state.fault = error;
  else if (error) report(new Error(error));
}

function summary() {
  const [take, plan] = [source(), state.plan];
  if (job) return job.cancelled ? "Cancelling…" : job.share === null ? "Waiting for another video…" : "Generating…";
  if (state.notice) return state.notice.text;
  if (state.fault) return locate(state.fault).cause ? `Fix ${locate(state.fault).name} to go on.` : state.fault;
  if (state.draft.compare && isUnedited()) return "Choose the seed that you like best.";
  if (!plan) return "";
  if (isUnedited() && !plan.kept.length) return "Edit the timeline, or generate again for a new take.";
  if (!plan.kept.length) return `Makes the whole video. ${(currentTake() && studio.refusals.edit) ?? ""}`;
  if (!plan.made.length) return `Nothing is new: every frame is copied from ${title(take.name)}.`;
  return `Makes ${plan.made.map((each) => span(...each)).join(", ")} anew, and keeps the rest of ${title(take.name)}.`;
}

const showWords = whenChanged((text, remarks) => {
  $("#status").replaceChildren(text, ...remarks.map((remark) => element("small", {}, remark)));
});

function showStatus() {
  showWords(shortened(summary()), state.plan?.remarks ?? []);
  $("#status").classList.toggle("failed", !job && Boolean(state.notice ? state.notice.failed : state.fault));
  Object.assign($("progress"), { hidden: !job, value: job?.share ?? 0 });
  $("#generate").textContent = job ? `Cancel · ${Math.round(100 * job.share)}%` : "Generate";
  $("#generate").classList.toggle("primary", !job);
}

const show = {
  keep: bind($("#keep"), (on, draft) => (draft.keep = on)),
  count: bind($("#count"), (count, draft) => (draft.count = Number(count))),
  seeds: bind($("#seeds"), (seeds, draft) => (draft.seeds = seeds)),
};

$("#generate").onclick = ({ detail }) => {
  if (!job) generate();
  else if (detail < 2) job.cancelled = true; // a double click on Generate is not a change of mind
};

onRender(() => {
  const { keep, count, seeds } = state.draft;
  for (const [name, value] of Object.entries({ keep: keep && !studio.refusals.edit, count, seeds })) show[name](value);
  $("#keep").disabled = studio.refusals.edit;
  $("#keep").parentNode.title = studio.refusals.edit ?? "Copy the frames that the edit leaves as they are";
  $("#count").disabled = chosenSeeds();
  showStatus();
  planSoon(request(), state.draft.take, studio.readAt);
});

if (job) follow(job.key);
