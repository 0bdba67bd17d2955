// Whether the telemetry itself is whole: what waits, what was dropped, which files are damaged.

import { h, refill, table } from "./dom.js";
import { bytes, count, moment, whole } from "./format.js";
import { scene } from "./scene.js";

// A few words for the top of the page, or nothing if all is well.
export function deliveryTrouble({ health, problems }) {
  const dropped = Object.values(health.dropped).reduce((sum, amount) => sum + amount, 0);
  const failing = health.destinations.filter(({ error, rejected }) => error || rejected).length;
  return [
    dropped && `${whole(dropped)} dropped`,
    failing && `${count(failing, "destination")} in trouble`,
    problems.length && count(problems.length, "damaged file"),
  ]
    .filter(Boolean)
    .join(", ");
}

function isSaid(sentences, text) {
  return sentences.some((sentence) => sentence.includes(text));
}

// Nothing for a destination that lacks nothing, or that is a function of the user's.
function syncCommand({ name, error, rejected, waiting_bytes }) {
  if (!name.includes("://") || !(rejected || (error && waiting_bytes))) return null;
  const quoted = /^[\w:/.@%+=,-]+$/.test(name) ? name : `'${name.replaceAll("'", "'\\''")}'`;
  return `otel-ml sync DIRECTORY --send-to ${quoted}${rejected ? " --from-start" : ""}`;
}

export function renderDelivery(element) {
  const { health, problems } = scene.overview;
  const dropped = Object.entries(health.dropped);
  // A destination's error is usually among the writers' errors too, in a whole sentence.
  const errors = health.destinations
    .filter(({ name, error }) => error && !isSaid(health.errors, `${name}: ${error}`))
    .map(({ name, error }) => `${name}: ${error}`);
  const complaints = [...errors, ...health.errors, ...problems];
  const commands = health.destinations.map(syncCommand).filter(Boolean);
  refill(element, [health, problems], () => [
    h("header", {}, h("h2", {}, "Delivery")),
    health.destinations.length > 0 &&
      table(
        ["Destination", ">Waiting", ">Rejected", ">As of"],
        health.destinations.map((one) => [
          h(
            "span.status",
            {
              "data-status": one.error ? "failed" : one.rejected ? "stalled" : "finished",
              title: one.name,
            },
            one.name,
          ),
          bytes(one.waiting_bytes),
          whole(one.rejected),
          moment(one.time),
        ]),
      ),
    dropped.length > 0 &&
      table(
        ["Dropped because of", ">Count"],
        dropped.map(([why, n]) => [why.replaceAll("_", " "), whole(n)]),
      ),
    complaints.map((text) => h("p.error", {}, text)),
    commands.map((command) =>
      h("p", {}, "To send it, run this on the job's directory: ", h("code", {}, command)),
    ),
    !dropped.length &&
      !complaints.length &&
      !commands.length &&
      h("p.calm", {}, "No writer has reported a drop or a failure."),
  ]);
}
