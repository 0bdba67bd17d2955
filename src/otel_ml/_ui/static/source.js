// Where the data comes from: the server, or the file itself when the page was exported.

import { cut, decode } from "./lines.js";
import { authorization } from "./token.js";
import { keptOfTrial } from "./trial-source.js";

export const RETRY_MS = 2000;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function get(route, parameters = {}) {
  const query = new URLSearchParams();
  for (const [key, values] of Object.entries(parameters)) {
    for (const value of [values].flat())
      if (value != null && value !== false) query.append(key, value);
  }
  const response = await fetch(`api/${route}?${query}`, { headers: authorization() }).catch(() => {
    throw new Refusal(0, "The server does not answer. Is otel-ml ui still running?");
  });
  if (response.ok) return response.json();
  const said = await response.json().catch(() => ({}));
  throw new Refusal(response.status, said.error ?? "The server failed. Its terminal says why.");
}

const server = {
  exportedAt: null,
  only: null,
  progress: () => get("progress"),
  experiments: () => get("experiments"),
  overview: (experiment, known) => get("overview", { experiment, known }),
  verdict: (experiment, known) => get("verdict", { experiment, known }),
  goodput: (experiment) => get("goodput", { experiment }),
  evidence: (experiment, { trial, kind, rank, start, twin }, choices) =>
    get("evidence", { experiment, trial, kind, culprit: rank, start, twin, ...choices }),
  roles: (experiment) => get("roles", { experiment }),
  sweep: (experiment, name, which) => get("sweep", { experiment, name, which }),
  comparison: (a_experiment, a, b_experiment, b) =>
    get("comparison", { a_experiment, a, b_experiment, b }),
  // The metrics that can be the x axis, and the trials that can be compared. Null for all.
  axes: (_experiment) => null,
  compared: (_experiment) => null,
  values: (experiment, name) => get("values", { experiment, name }),
  trial: (experiment, question) => get("trial", { experiment, ...question }),
  chart: async (query) => (await get("chart", query)).map(decode),
};

/** @returns {typeof server} */
function exported({ time, listing, experiments }) {
  const contents = new Map(experiments);
  const find = (name) => {
    if (!contents.has(name))
      throw new Refusal(404, `This report has no experiment named “${name}”.`);
    return contents.get(name);
  };
  return {
    exportedAt: time,
    only: contents.size === 1 ? experiments[0][0] : null,
    progress: async () => [0, 0],
    experiments: async () => listing,
    overview: async (name) => find(name).overview,
    verdict: async (name, known) => (known ? null : find(name).verdict),
    goodput: async (name) => parse(find(name).goodput),
    async evidence(name, finding, { part, ...choices }) {
      const { evidence, verdict } = find(name);
      const chosen = [part, ...Object.values(choices)].filter((choice) => choice != null);
      const answer = evidence[verdict.findings.indexOf(finding)]?.[chosen.join(" ")];
      if (!answer) throw new Refusal(404, "This is left out of the report. otel-ml ui has it.");
      return parse(answer);
    },
    roles: async (name) => find(name).sweep.roles,
    sweep: async (name, metric, which) => parse(kept(find(name).sweep.results, metric, which)),
    comparison: async (name, a, of, b) =>
      parse(kept(of === name ? find(name).sweep.comparisons : [], a, b)),
    axes: (name) => find(name).sweep.axes.map(([[x]]) => x),
    compared: (name) => find(name).sweep.compared,
    values: async (name) => find(name).values,
    async trial(name, question) {
      const kept = find(name).trials.find(([trial]) => trial === question.trial);
      if (typeof kept?.[1] === "string") kept[1] = JSON.parse(kept[1]);
      const answer = kept && keptOfTrial(kept[1], question);
      if (!answer) throw new Refusal(404, "This is left out of the report. otel-ml ui has it.");
      return answer;
    },
    async chart({ experiment, kind, name, trial, ranks, ...window }) {
      const wanted = (line) => !trial.length || line.trial == null || trial.includes(line.trial);
      const { charts, sweep } = find(experiment);
      const lines = JSON.parse(
        window.by ? kept(sweep.axes, window.by, name) : charts[`${kind} ${name}`],
      );
      return lines
        .filter((line) => wanted(line) && (ranks || !line.minor))
        .map((line) => cut(decode(line), window))
        .filter((line) => line.y.length || line.unplaced);
    },
  };
}

// Where an answer could not be worked out at export, the report has the reason.
function parse(text) {
  const answer = JSON.parse(text);
  if (answer?.export_error) throw new Refusal(500, answer.export_error);
  return answer;
}

// A report has answers to some pairs of choices.
function kept(answers, first, second) {
  const found = answers.find(([[a, b]]) => a === first && b === second);
  if (!found) throw new Refusal(404, "This is left out of the report. otel-ml ui has it.");
  return found[1];
}

const embedded = document.getElementById("exported");
export const source = embedded ? exported(JSON.parse(embedded.textContent)) : server;
