"""`diverged`: where the loss blew up or stopped being a number, and what is left to resume from."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from otel_ml._analysis import checkpoints, stretches
from otel_ml._analysis.evidence import Evidence
from otel_ml._analysis.finding import Finding, Inconclusive, count, length, worth_telling_s
from otel_ml._analysis.layer_spells import LayerEvidence
from otel_ml._base.text import safe
from otel_ml._model import names
from otel_ml._read.arrow import Array
from otel_ml._read.readings import Readings

BLOCK = 5  # Reports. A spike must lift their median, so one bad batch is none.
BEFORE = 50  # The reports that say what is usual.
WARM_UP_SHARE = 0.1
SPIKE, LASTING_SPIKE, BLOW_UP = 1.5, 2.0, 10.0  # Times the usual value.
# A rise must also be this share of the first values, or a loss near zero would spike all the time.
SHARE_OF_START, LEAST_RISE = 0.1, 0.05
NOISES = 5.0
MAX_EXAMINED = 40
LEAD_STEPS = 32  # How long before the loss shows it a layer's trouble may have ended.

_WATCH_LAYERS = "In PyTorch, ctx.watch_layers(model) shows which layer goes wrong first."
_LOSS_WORDS = {"loss", "losses", "nll", "xent", "ce", "mse", "rmse", "mae", "perplexity", "ppl"}
_PLAIN_WORDS = {"loss", "train", "training", "total", "step", "batch", "lm"}
# In reinforcement learning and in GANs, a loss rises and falls by design.
_CONTESTED_WORDS = {
    *("reward", "rewards", "rew", "return", "returns", "episode", "episodic", "rollout", "env"),
    *("policy", "actor", "critic", "td", "qf", "vf", "q", "pg", "ppo", "dqn"),
    *("g", "d", "gen", "generator", "disc", "discriminator", "gan", "adv", "adversarial"),
}


class Episode(NamedTuple):
    """Places among a loss's reports. `stop` is their count if it never recovered."""

    first: int
    stop: int
    nonfinite: int | None = None  # The first such report.
    usual: float | None = None  # None unless it began as a spike.


def divergence(evidence: Evidence) -> Iterator[Finding | Inconclusive]:
    layers = LayerEvidence(evidence)
    yield from _of_loss(evidence, layers)
    yield from layers.unexplained()


def _of_loss(evidence: Evidence, layers: LayerEvidence) -> Iterator[Finding | Inconclusive]:
    recording, _, attempt, _ = evidence
    if not (attempt.trains and attempt.has_reports):
        return
    of_ranks = {rank: recording.metrics(part.runs) for rank, part in attempt.ranks.items()}
    metrics = {name: one for own in reversed(of_ranks.values()) for name, one in own.items()}
    if (name := _main_loss(metrics)) is None:
        return
    losses = {rank: own[name] for rank, own in of_ranks.items() if name in own}
    has_ended = attempt.end_ns is not None or attempt.status(recording.now) != "running"
    found = [
        (rank, episode)
        for rank, loss in losses.items()
        for episode in _episodes(loss, metrics, has_ended=has_ended)
    ]
    yield from _late_first_value(next(iter(losses.values())), metrics)
    found.sort(key=lambda one: losses[one[0]].step[one[1].first])
    while found:
        rank, episode = found[0]
        loss = losses[rank]
        last_step = loss.step[episode.first : episode.stop].max()
        together = [one for one in found if losses[one[0]].step[one[1].first] <= last_step]
        found = found[len(together) :]
        # A loss that one rank reports for several says nothing against that rank.
        is_alone = len(of_ranks) == 1 and (attempt.runs[0].info.world_size or 1) == 1
        finding = _finding(
            evidence, loss, episode, rank if is_alone else _went_first(losses, together)
        )
        step_s = (loss.time[-1] - loss.time[0]) / max(1, loss.size - 1)
        step_s /= max(1.0, float(np.median(np.diff(loss.step))) if loss.size > 1 else 1.0)
        start = finding.start if episode.first else -math.inf
        end = finding.end if episode.stop < loss.size else math.inf
        if layers.is_watched:
            shown = loss.time[episode.first] + step_s  # It may be reported before `backward`.
            said = layers.explain(start - LEAD_STEPS * step_s, end, shown=shown)
            yield finding._replace(evidence=f"{finding.evidence} {said}")
        else:
            yield finding._replace(advice=f"{finding.advice} {_WATCH_LAYERS}")


def _late_first_value(loss: Readings, metrics: Mapping[str, Readings]) -> Iterator[Inconclusive]:
    """NaN may stand for "not measured yet", but seldom for long in a training loss."""
    if math.isfinite(loss.value[0]) or names.is_held_out(loss.name):
        return
    finite = np.isfinite(loss.value)
    first = int(finite.argmax())
    is_long = first >= max(2 * BLOCK, WARM_UP_SHARE * loss.size)
    if is_long and finite[first:].mean() > 0.5 and not _is_contested(tuple(metrics)):
        yield Inconclusive(
            f"{safe(loss.name)} was not a finite number before step {loss.step[first]:,}, so "
            "those steps may have been for nothing.",
            "If it was not measured yet, leave it out of those reports.",
            is_open=True,
        )


def _main_loss(metrics: Mapping[str, Readings]) -> str | None:
    """The training loss as a whole, or what is most like it. Its parts go wrong with it."""

    def preference(name: str) -> tuple[bool, bool, bool, int, int]:
        words, one = names.words(name), metrics[name]
        is_plain = _PLAIN_WORDS.issuperset(words)
        is_filled = is_plain or math.isfinite(one.figures.min)
        return is_filled, not names.is_held_out(name), "loss" in words, one.size, is_plain

    return max(filter(_is_loss, metrics), key=preference, default=None)


@functools.lru_cache(maxsize=4096)
def _is_loss(name: str) -> bool:
    words = set(names.words(name))
    is_time = names.is_timer(name) or "time" in words
    return not is_time and bool(words & _LOSS_WORDS) and names.known_mode(name) == "min"


def _episodes(loss: Readings, metrics: Mapping[str, Readings], *, has_ended: bool) -> list[Episode]:
    value = loss.value
    finite = np.isfinite(value)
    gaps = [] if finite.all() else _nonfinite(loss, finite, has_ended=has_ended)
    spikes = []
    low, high = loss.figures.min, loss.figures.max
    if low >= 0 and high > SPIKE * low and not _is_contested(tuple(metrics)):
        # Placeholders and blips are left out, and the rest counts as higher than any number.
        kept = finite.copy()
        for gap in gaps:
            kept[gap.first : gap.stop] = True
        places = np.append(np.flatnonzero(kept), len(value))
        level = np.where(finite, value, np.inf)[kept]
        if {"perplexity", "ppl"}.intersection(names.words(loss.name)):
            level = np.log(np.maximum(level, 1))
        for first, stop in _spikes(level, is_held_out=names.is_held_out(loss.name)):
            usual = float(np.median(value[places[max(0, first - BEFORE) : first]]))
            spikes.append(Episode(int(places[first]), int(places[stop]), usual=usual))
        spikes = [one for one in spikes if not _is_planned(loss, one, metrics)]
    found = []
    for spike in spikes:
        inside = [gap for gap in gaps if spike.first <= gap.first < spike.stop]
        if not inside or inside[0].first > spike.first:
            gaps = [gap for gap in gaps if gap not in inside]
            found.append(spike._replace(nonfinite=inside[0].first if inside else None))
    return [one for one in sorted(found + gaps, key=lambda one: one.first) if _costs(loss, one)]


@functools.lru_cache(maxsize=256)
def _is_contested(reported: tuple[str, ...]) -> bool:
    # `q` and `d` say something of a loss, and nothing in `grad_norm/q_proj`.
    words = {
        word
        for name in reported
        for word in names.words(name)
        if len(word) > 3 or "loss" in names.words(name)
    }
    return bool(words & _CONTESTED_WORDS)


def _nonfinite(loss: Readings, finite: Array, *, has_ended: bool) -> list[Episode]:
    """The stretches of NaN or infinity that do not just stand for "not measured in this step"."""
    gaps = stretches.runs_of(~finite)
    sizes = sorted((gap.stop - gap.start for gap in gaps), reverse=True)
    if names.is_held_out(loss.name) and finite.sum() < 2:
        return []
    is_sparse = len(gaps) > 1 and (finite[1:] & finite[:-1]).sum() < finite.sum() / 2
    found = []
    for gap in gaps:
        size, is_last = gap.stop - gap.start, gap.stop == len(finite)
        usual = 0 if len(sizes) == 1 else sizes[1] if is_sparse else int(np.median(sizes[1:]))
        fewest = 1 if is_last and has_ended else BLOCK
        is_before_first_value = gap.start == 0 and not is_last
        if size >= fewest and size > 2 * usual and not is_before_first_value:
            found.append(Episode(gap.start, gap.stop, nonfinite=gap.start))
    return found


def _spikes(level: Array, *, is_held_out: bool) -> list[tuple[int, int]]:
    """Where each begins, and where it has recovered."""
    size = len(level)
    if size < 4:
        return []
    width = BLOCK if size >= 8 * BLOCK else 3 if size >= 4 * BLOCK else 1
    skipped = size % width  # At the start, so that the last reports count.
    smooth = np.sort(level[skipped:].reshape(-1, width), axis=1)[:, width // 2]
    if not (smooth > SPIKE * np.minimum.accumulate(smooth)).any():
        return []
    firsts = np.sort(level[: max(3, 2 * width)])
    start = float(firsts[len(firsts) * 3 // 4])
    early = float(np.median(smooth[: max(1, len(smooth) // 20)]))
    least = max(SHARE_OF_START * min(start, early), min(LEAST_RISE, 2 * BLOW_UP * start))

    found: list[tuple[int, int, float]] = []
    for part in _raised(smooth, least):
        calm = max(1, skipped + (part.start - 1) * width)
        before = np.sort(level[max(0, calm - BEFORE) : calm])
        usual, upper, top = (float(before[int(len(before) * at)]) for at in (0.5, 0.84, 0.97))
        rise = max((SPIKE - 1) * usual, least, NOISES * (upper - usual), 2 * (top - usual))
        if not len(high := np.flatnonzero(smooth[part] > usual + rise)):
            continue
        block = part.start + int(high[0])
        if found and skipped + block * width < found[-1][1]:
            continue
        back = np.flatnonzero(smooth[block:] <= usual + rise / 2)
        after = block + int(back[0]) if len(back) else len(smooth)
        first = _onset(level, skipped + block * width, width, usual + rise / 2)
        peak, stop = float(smooth[block:after].max()), skipped + after * width
        has_blown_up = peak > BLOW_UP * max(start, usual)
        # Validation loss also rises when a model overfits.
        if is_held_out or width == 1:
            is_spike = has_blown_up and stop == size
        elif first < max(2 * BLOCK, WARM_UP_SHARE * size):
            is_spike = has_blown_up
        elif stop == size:
            is_spike = has_blown_up or (peak > LASTING_SPIKE * usual and stop - first > BLOCK)
        else:
            is_spike = True
        if is_spike:
            found.append((first, stop, peak))
    return [(first, stop) for first, stop, peak in found if not _is_routine(found, peak, start)]


def _raised(smooth: Array, least: float) -> list[slice]:
    """The stretches that are worth a closer look, in order."""
    lowest = np.minimum.accumulate(smooth)
    if not (is_raised := smooth > np.maximum(SPIKE * lowest, lowest + least)).any():
        return []
    # A loss may settle above its lowest value, and spike from there.
    trailing = _trailing_median(smooth, BEFORE // BLOCK)
    has_jumped = smooth > np.maximum(SPIKE * trailing, trailing + least)
    parts = stretches.runs_of(is_raised) + stretches.runs_of(has_jumped)
    parts.sort(key=lambda part: trailing[part.start] - smooth[part].max())
    return sorted(parts[:MAX_EXAMINED], key=lambda part: part.start)


def _trailing_median(values: Array, count: int) -> Array:
    padded = np.concatenate([np.full(count, values[0]), values[:-1]])
    windows = np.lib.stride_tricks.sliding_window_view(padded, count)
    medians: Array = np.sort(windows, axis=1)[:, count // 2]
    return medians


def _onset(level: Array, first: int, width: int, bar: float) -> int:
    """The first of the unbroken row of high reports that reaches into this block."""
    first += int(np.argmax(level[first : first + width] > bar))
    calm = np.flatnonzero(level[:first] <= bar)
    return int(calm[-1]) + 1 if len(calm) else max(1, first)


def _is_routine(spikes: list[tuple[int, int, float]], peak: float, start: float) -> bool:
    """Unshuffled data, or one model after another, makes the same hump again and again."""
    alike = [first for first, _, other in spikes if peak / 2 <= other <= 2 * peak]
    if len(alike) < 3 or peak > LASTING_SPIKE * start:
        return False
    gaps = np.diff(alike)
    return len(alike) >= 5 or bool(np.ptp(gaps) < 0.2 * gaps.mean())


def _is_planned(loss: Readings, spike: Episode, metrics: Mapping[str, Readings]) -> bool:
    """Whether it came with a new count of steps, or a warm restart of the learning rate."""
    near = slice(max(0, spike.first - BLOCK), spike.first + 1)
    if (np.diff(loss.step[near].astype(float)) < 0).any():
        return True
    if not np.median(loss.value[spike.first : spike.stop]) < loss.value[:BLOCK].max():
        return False
    before = loss.time[max(0, spike.first - BLOCK)]
    for name, rate in metrics.items():
        if "lr" in names.words(name) or names.words(name)[-2:] == ("learning", "rate"):
            old = rate.between(0, before)
            new = rate.between(before, loss.time[min(spike.first + BLOCK, loss.size - 1)] + 1e-3)
            if len(old) and len(new):
                return bool(2 * old[-1] < new.max() <= 1.01 * old.max())
    return False


def _costs(loss: Readings, episode: Episode) -> bool:
    if episode.stop == loss.size:
        return True
    time = loss.time
    worth_s = worth_telling_s(time[-1] - time[0], (time[-1] - time[0]) / loss.size)
    lost_s = time[episode.stop] - time[episode.first]
    steps = max(episode.stop - episode.first, loss.step[episode.stop] - loss.step[episode.first])
    return bool(steps >= 2 * BLOCK and episode.stop - episode.first >= BLOCK and lost_s >= worth_s)


def _went_first(losses: Mapping[int, Readings], together: list[tuple[int, Episode]]) -> int | None:
    """Noise decides where a spike first shows, so only NaN, or being alone, singles a rank out."""
    rank, episode = together[0]
    step, peers = losses[rank].step[episode.first], [losses[r] for r in losses if r != rank]
    if episode.usual is not None:
        last = losses[rank].step[episode.stop - 1]
        during = [one.value[(one.step >= step) & (one.step <= last)] for one in peers]
        are_calm = all(len(one) and np.median(one) < SPIKE * episode.usual for one in during)
        return rank if peers and len(together) == 1 and are_calm else None
    are_sound = all(np.isfinite(one.value[one.step == step]).any() for one in peers)
    is_first = all(losses[r].step[other.first] > step for r, other in together if r != rank)
    return rank if peers and are_sound and is_first else None


def _finding(evidence: Evidence, loss: Readings, episode: Episode, rank: int | None) -> Finding:
    attempt = evidence.attempt
    step, time, value = loss.step, loss.time, loss.value
    first, has_recovered = episode.first, episode.stop < loss.size
    start, end = float(time[max(0, first - 1)]), float(time[min(episode.stop, loss.size - 1)])
    if not has_recovered and (steps := checkpoints.step_times(evidence)):
        end = max(end, float(steps.time[-1]))

    said = safe(loss.name)
    if episode.usual is not None:
        during = value[first : episode.stop]
        peak = during[np.isfinite(during)].max(initial=episode.usual)
        if first < BLOCK:  # So few reports show nothing usual.
            said += f" rose from the start: it was {episode.usual:.3g} before step {step[first]:,}"
            said += f", and reached {peak:.3g}"
        else:
            said += f" left its usual {episode.usual:.3g} at step {step[first]:,}"
            said += f" and rose to {peak:.3g}"
        said += "" if episode.nonfinite is None else ". It"
    if (at := episode.nonfinite) is not None:
        said += f" became {'NaN' if np.isnan(value[at]) else 'infinite'} at step {step[at]:,}"
    if rank is not None and len(attempt.runs) > 1:
        said += f", on rank {rank} before any other"
    if has_recovered:
        said += f". It had recovered by step {step[episode.stop]:,}, {length(end - start)} later."
    elif more := int(step[-1]) - int(step[first]):
        said += f". Training went on for {count(abs(more), 'more step')}, and it did not recover."
    else:
        said += ", its last."

    advice = "If it happens again, clip gradients, and look at the batches of those steps."
    if not has_recovered:
        advice = "Lower the learning rate or clip gradients, and look at that step's batch."
        advice = f"{_resume_advice(evidence, loss, episode)} {advice}".strip()
    has_broken_off = attempt.status(evidence.recording.now) in ("failed", "lost", "stopped")
    return Finding(
        kind="diverged",
        start=start,
        end=end,
        lost_s=end - start,
        evidence=said,
        rank=rank,
        host=None if rank is None else attempt.ranks[rank].host,
        advice=advice,
        is_ending=not has_recovered and has_broken_off,
    )


def _resume_advice(evidence: Evidence, loss: Readings, episode: Episode) -> str:
    """Only a good loss vouches for a checkpoint, so none counts that came after the last one."""
    if not episode.first:
        is_resumed = evidence.attempt.position > 0
        return "The checkpoint that it began from may be bad already." if is_resumed else ""
    good_step = int(loss.step[episode.first - 1])
    return checkpoints.resume_advice(evidence, before_step=good_step + 1)
