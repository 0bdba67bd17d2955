// All about one trial, when only one is shown.

import { h, refill, table } from "./dom.js";
import { duration, moment } from "./format.js";
import { colourOf, scene, statusLabel, trialLabel } from "./scene.js";

export function renderDetails(element) {
  const trial =
    scene.shown.size === 1 && scene.overview.trials.find((one) => scene.shown.has(one.trial));
  element.hidden = !trial;
  if (!trial) return;
  const attempts = attemptsOf(trial.trial);
  const params = Object.entries(trial.params);
  refill(element, [trial.trial, colourOf(trial.trial), params, attempts], () => [
    h("header", {}, h("h2", {}, trialLabel(trial.trial))),
    table(
      ["Attempt", "Status", "Started", ">Time", "Hosts"],
      attempts.map((one) => [
        String(one.number),
        statusLabel(one.status),
        moment(one.start, 1),
        duration(one.end - one.start),
        one.hosts.join(", "),
      ]),
    ),
    attempts
      .filter((one) => one.error)
      .map((one) => h("p.error", {}, `Attempt ${one.number}: ${one.error}`)),
    params.length > 0 &&
      h(
        "dl",
        {},
        params.map(([key, value]) =>
          h(
            "",
            {},
            h("dt", {}, key),
            h("dd", {}, typeof value === "string" ? value : JSON.stringify(value)),
          ),
        ),
      ),
  ]);
}

function attemptsOf(trial) {
  const attempts = [];
  for (const { host, bars } of scene.overview.lanes) {
    for (const { attempt: number, status, start, end, error } of bars.filter(
      (bar) => bar.trial === trial && !bar.aside,
    )) {
      const one = (attempts[number] ??= { number, status, start, end, error, hosts: [] });
      Object.assign(one, {
        start: Math.min(one.start, start),
        end: Math.max(one.end, end),
        error: one.error ?? error,
      });
      if (status === "failed" || one.status === "finished") one.status = status;
      if (!one.hosts.includes(host)) one.hosts.push(host);
    }
  }
  return attempts.filter(Boolean);
}
