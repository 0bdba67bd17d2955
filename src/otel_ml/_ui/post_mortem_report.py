"""The post-mortem in an exported report: what each finding opens with, then its other choices."""

import itertools
import json
from collections.abc import Iterator, Sequence

from otel_ml._ui.embedding import answer_or_failure
from otel_ml._ui.events import Row
from otel_ml._ui.evidence_requests import PARTS, EvidenceRequest, FindingKey
from otel_ml._ui.reader import PageReader

MAX_FINDINGS, MAX_BYTES = 20, 4_000_000  # In the whole report.
_RANKS = 4  # A flame graph is there for each pair of this many.


def add(reader: PageReader, contents: Sequence[tuple[str, Row]]) -> None:
    """Gives each experiment its `goodput`, and its `evidence` as text, by finding and choice."""
    of_each = []
    for name, content in contents:
        verdict, content["evidence"] = content["verdict"], {}
        content["goodput"] = "null"
        if "error" not in verdict:
            content["goodput"] = answer_or_failure(f"the goodput of {name}", reader.goodput, name)
        of_each.append([(name, content, *one) for one in enumerate(verdict["findings"])])
    # Each experiment's first finding comes before any second one.
    in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*of_each)))
    left, others = MAX_BYTES, []
    for name, content, at, row in itertools.islice(in_turn, MAX_FINDINGS):
        key = FindingKey(row["trial"], row["kind"], row["rank"], row["start"], row["twin"])
        first = {part: _evidence(reader, name, EvidenceRequest(part, key)) for part in PARTS}
        if (size := sum(map(len, first.values()))) <= left:
            left -= size
            content["evidence"][at] = first
            others += [(name, first, *one) for one in _other_choices(key, first)]
    for name, answers, choice, request in others:
        if (left := left - len(answer := _evidence(reader, name, request))) < 0:
            break
        answers[choice] = answer


def _evidence(reader: PageReader, name: str, request: EvidenceRequest) -> str:
    what = f"evidence for the {request.finding.kind} of {name}/{request.finding.trial}"
    return answer_or_failure(what, reader.evidence, name, request)


def _other_choices(key: FindingKey, first: dict[str, str]) -> Iterator[tuple[str, EvidenceRequest]]:
    if "measures" in (heat := json.loads(first["heat"]) or {}):
        for measure in heat["measures"]:
            yield f"heat {measure}", EvidenceRequest("heat", key, measure=measure)
    if "ranks" in (flames := json.loads(first["flames"]) or {}):
        shown = [side["rank"] for side in (flames["chosen"], flames["baseline"]) if side]
        ranks = list(dict.fromkeys([*shown, *flames["ranks"]]))[:_RANKS]
        for rank, against in itertools.product(ranks, ["healthy"] * flames["has_healthy"] + ranks):
            if rank != against:
                request = EvidenceRequest("flames", key, rank=rank, against=against)
                yield f"flames {rank} {against}", request
