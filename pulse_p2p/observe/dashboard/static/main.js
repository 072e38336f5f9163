// Polls the two documents and draws them. The server writes the sentences.

import { Chart } from "./chart.js";
import { Table } from "./table.js";
import { bytes, count, duration, element, prose, share, show } from "./text.js";

const POLL_MS = 2000;
const PATIENCE_MS = 30000;
const LARGE = " The next is large too if the trainer did not go back.";
const TONES = {
  // A node's state or a volunteer's, in the order in which they need attention.
  dropped: "problem",
  failing: "problem",
  "unknown version": "problem",
  disconnected: "problem",
  behind: "problem",
  silent: "note",
  joining: "note",
  skipping: "note",
  paused: "note",
  fetching: "ok",
  "up to date": "ok",
  proven: "ok",
  "on probation": "note",
  "not ready": "note",
  away: "quiet",
  revoked: "quiet",
};
const URGENCY = Object.keys(TONES);

const $ = (selector) => document.querySelector(selector);

const ago = (age) => `${duration(age < 60 ? age : age - (age % 60))} ago`;

const name = { title: "Name", key: "name", cell: (text) => element("bdi", {}, text || "–") };
const invite = { ...name, title: "Invite", key: "invite", isOptional: true };
const peer = {
  title: "Peer id",
  key: "peer_id",
  cell: (id) => element("code", { title: id }, id),
};
const state = {
  title: "State",
  key: "state",
  cell: (text) => element("span", { className: `dot ${TONES[text] ?? "note"}` }, text),
  rank: (row) => URGENCY.indexOf(row.state) - (row.why ? 0.5 : 0),
};

const fleet = new Table($("#fleet"), {
  noun: "nodes",
  sortedBy: "state",
  groupOf: (row) => (row.why && row.state !== "dropped" ? `${row.state}: ${row.why}` : row.state),
  columns: [
    name,
    invite,
    state,
    { title: "Why", key: "why", cell: (text) => element("span", {}, ...prose(text)) },
    { title: "Holds", key: "held", isNumber: true },
    { title: "Behind", key: "lag", isNumber: true },
    { title: "Serves", key: "served", isNumber: true },
    { title: "Last heard", key: "age_s", isNumber: true, cell: ago },
    { title: "Software", key: "software", cell: name.cell },
    peer,
  ],
});

const volunteers = new Table($("#volunteers"), {
  noun: "volunteers",
  sortedBy: "state",
  groupOf: (row) => row.state,
  columns: [
    { ...name, title: "Name (claimed)" },
    invite,
    state,
    { title: "Replies", key: "replies", isNumber: true },
    { title: "Tokens", key: "tokens", isNumber: true },
    { title: "Checks passed", key: "passed", isNumber: true },
    { title: "In doubt", key: "doubted", isNumber: true },
    { title: "Dropped because", key: "fault" },
    peer,
  ],
});

/** A share's time is missing if too many nodes lack the version, or if none has reported it. */
function timeTo(key, share) {
  return ({ spread }) =>
    spread?.[key] ?? (spread && spread.lacking > (1 - share) * spread.expected ? null : undefined);
}

const charts = [
  new Chart($("#spread"), {
    lines: [
      { label: "half", value: timeTo("median_s", 0.5) },
      { label: "90%", value: timeTo("p90_s", 0.9) },
      { label: "all", value: timeTo("slowest_s", 1) },
    ],
    format: (seconds) => `${count(Number(seconds.toFixed(seconds < 10 ? 2 : 0)))} s`,
    remark: ({ spread }) => {
      const lacking = spread?.lacking ? `; lacking it: ${count(spread.lacking)}` : "";
      return spread ? `; nodes timed: ${count(spread.nodes)}${lacking}` : "";
    },
    empty: "This fills in as nodes report versions that were published after they joined.",
  }),
  new Chart($("#size"), {
    rollbackNote: LARGE,
    lines: [{ label: "patch", value: (point) => point.patch_bytes ?? undefined }],
    format: bytes,
    empty: "No patch yet. The first comes with the second version.",
  }),
  new Chart($("#changed"), {
    rollbackNote: LARGE,
    lines: [{ label: "changed", value: (point) => point.changed ?? undefined }],
    format: share,
    remark: ({ changed }) =>
      changed === null ? "" : `; ${(100 - 100 * changed).toFixed(2)}% sparse`,
    empty: "This is counted from the sparse patches that this home holds. It has none yet.",
  }),
];

function notice({ tone, headline, detail, remedy, command }) {
  return element(
    "section",
    { className: `card notice ${tone}` },
    element("h2", {}, headline),
    element("p", {}, ...prose(`${detail} ${remedy}`)),
    command && element("code", {}, command),
  );
}

function tile({ label, value, note, is_claim, share }) {
  const claim = is_claim && element("span", { className: "claim" }, "claimed");
  const bounds = { value: share, high: 0.9, optimum: 0, ariaLabel: `${label}: share of the cap` };
  return element(
    "div",
    { className: "card tile" },
    element("div", { className: "quiet" }, `${label} `, claim),
    element("strong", {}, value),
    element("div", { className: "quiet" }, ...prose(note)),
    share !== null && element("meter", bounds),
  );
}

function check({ tone, headline, detail }) {
  const verdict = element("span", { className: "unseen" }, ` (${tone})`);
  const term = element("dt", { className: `dot ${tone}` }, headline, verdict);
  return [term, element("dd", {}, ...prose(detail))];
}

function drawOverview(page) {
  const verdict = page.notices[0].headline;
  document.title = `${verdict} · pulse-p2p`;
  if ($("#verdict").textContent !== verdict) $("#verdict").textContent = verdict;
  $("#who").textContent = page.run ? `${page.role} · run ${page.run}` : page.role;
  show($("#notices"), page.notices.map(notice));
  show($("#tiles"), page.tiles.map(tile));
  show($("#limits .tiles"), page.limits.map(tile));
  show($("#checks dl"), page.checks.flatMap(check));
  $("#limits").hidden = !page.limits.length;
  $("#checks").hidden = !page.checks.length;
  $("#charts").hidden = !page.run;
  $("#spread").hidden = !page.fleet;
  const unheard = "The fleet shows here while a node runs on this home.";
  fleet.update(page.fleet, page.is_running ? "No node has reported yet." : unheard);
  volunteers.update(page.volunteers, "No volunteer has joined with --work yet.");
}

/** The home itself is gone or unreadable, so what was drawn from it must go too. */
class NoHome extends Error {}

let isPaused = false;
let drawnAt = null;

async function load(path) {
  const silent = () => {
    throw new Error("The dashboard does not answer. Is pulse-p2p dashboard still running?");
  };
  const reply = await fetch(path, { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(silent);
  const content = await reply.json().catch(silent);
  if (!reply.ok) throw new NoHome(`${content.error}.`);
  return content;
}

function sayIfOffline(error) {
  $("main").hidden = $("#who").hidden = error instanceof NoHome;
  const since = drawnAt && !$("main").hidden ? ` What follows is from ${drawnAt.toLocaleTimeString()}.` : "";
  const text = error ? error.message + since : "";
  if ($("#offline").textContent !== text) $("#offline").textContent = text;
  $("#offline").hidden = !error;
  $("main").classList.toggle("old", Boolean(error));
  if (error) document.title = "Unknown · pulse-p2p";
  else drawnAt = new Date();
}

async function poll(path, draw, onDone = () => {}) {
  for (let isFirst = true; ; isFirst = false) {
    if (isFirst || !(isPaused || document.hidden)) {
      await load(path)
        .then((content) => isPaused || draw(content))
        .then(() => onDone(null), onDone);
    }
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
}

$("#pause").onclick = ({ target }) => {
  isPaused = !isPaused;
  target.textContent = isPaused ? "Paused. Resume updates" : "Pause updates";
};
poll("overview.json", drawOverview, sayIfOffline);
poll("history.json", (points) => charts.forEach((chart) => chart.update(points)));
