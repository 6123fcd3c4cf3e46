"""Clustering machines, one aspect at a time, and naming those in rare clusters."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from tracekit.analysis.outliers.aspects import Aspect, Difference, Latency, Mix
from tracekit.analysis.outliers.features import (
    Subject,
    count_mixes,
    list_subjects,
    measure_latencies,
)
from tracekit.columns.arrow import Array
from tracekit.model.tables import Tables

Value = TypeVar("Value")

# One against three is the least that makes a rule and an exception.
FEWEST_PEERS = 4
# A rare cluster has at most a third of the largest one's members, and a tenth of all, or three.
_RARE_OF_LARGEST, _RARE_OF_ALL, _ALWAYS_FEW = 1 / 3, 1 / 10, 3


@dataclass
class Assessment:
    """How one machine of one trace compares with its peers.

    `cluster` counts from 1, largest first, and is None if there was too little to compare.
    An outlier has `differences`, the largest first.
    """

    subject: Subject
    cluster: int | None = None
    differences: list[Difference] = field(default_factory=list)

    @property
    def score(self) -> float:
        return self.differences[0].distance if self.differences else 0.0


def find_outliers(archive: Tables) -> list[Assessment]:
    """Judge each machine of each trace. The tables must have a column `trace`."""
    assessments = {subject: Assessment(subject) for subject in list_subjects(archive)}
    mixes, latencies = count_mixes(archive), measure_latencies(archive)
    clusters: list[list[Subject]] = []
    for peers in _peer_groups(list(assessments)):
        aspects: list[Aspect] = [Mix(name, own) for name, own in _among(peers, mixes)]
        aspects += [Latency(name, own) for name, own in _among(peers, latencies)]
        labels: dict[Subject, dict[int, int]] = defaultdict(dict)
        for number, aspect in enumerate(aspects):
            if len(aspect.subjects) >= FEWEST_PEERS:
                linked = _link(aspect)
                for subject, label in zip(aspect.subjects, linked.tolist(), strict=True):
                    labels[subject][number] = label
                for subject, difference in _exceptions(aspect, linked):
                    assessments[subject].differences.append(difference)
        clusters += _agreeing(labels)
    for number, members in enumerate(sorted(clusters, key=len, reverse=True), 1):
        for subject in members:
            assessments[subject].cluster = number
            assessments[subject].differences.sort(key=lambda difference: -difference.distance)
    return sorted(assessments.values(), key=lambda each: -each.score)


def _peer_groups(subjects: Sequence[Subject]) -> list[set[Subject]]:
    """A machine that is in enough traces is compared with itself; the others, with each other."""
    traces = Counter(subject.machine for subject in subjects)
    groups: dict[str | None, set[Subject]] = defaultdict(set)
    for subject in subjects:
        groups[subject.machine if traces[subject.machine] >= FEWEST_PEERS else None].add(subject)
    return list(groups.values())


def _among(
    peers: set[Subject], aspects: Mapping[str, Mapping[Subject, Value]]
) -> Iterator[tuple[str, dict[Subject, Value]]]:
    in_order = sorted(peers)
    for name, values in aspects.items():
        yield name, {subject: values[subject] for subject in in_order if subject in values}


def _link(aspect: Aspect) -> Array:
    """Label rows by single linkage: a cluster ends at a real gap, never in a gradual spread."""
    labels = np.zeros(len(aspect.subjects), np.int64)
    unlabelled, label = np.arange(len(labels)), 0
    while len(unlabelled):
        frontier, unlabelled = [int(unlabelled[0])], unlabelled[1:]
        labels[frontier] = label
        while frontier and len(unlabelled):
            near = aspect.distances(frontier.pop(), unlabelled) < 1
            labels[unlabelled[near]] = label
            frontier += unlabelled[near].tolist()
            unlabelled = unlabelled[~near]
        label += 1
    return labels


def _exceptions(aspect: Aspect, labels: Array) -> Iterator[tuple[Subject, Difference]]:
    """Set each member of a rare cluster against the nearest common one."""
    sizes = np.bincount(labels)
    most = min(sizes.max() * _RARE_OF_LARGEST, max(_ALWAYS_FEW, len(labels) * _RARE_OF_ALL))
    is_rare = sizes[labels] <= most
    common = np.flatnonzero(~is_rare)
    # Where most are exceptions, there is no rule.
    if 2 * len(common) > len(labels):
        for row in np.flatnonzero(is_rare).tolist():
            nearest = labels[common[np.argmin(aspect.distances(row, common))]]
            yield aspect.subjects[row], aspect.difference(row, np.flatnonzero(labels == nearest))


def _agreeing(labels: Mapping[Subject, dict[int, int]]) -> list[list[Subject]]:
    """Gather those that have some aspect in common, and the same label in every such aspect."""
    alike: dict[tuple[tuple[int, int], ...], list[Subject]] = defaultdict(list)
    for subject, own in labels.items():
        alike[tuple(own.items())].append(subject)
    clusters: list[tuple[dict[int, int], list[Subject]]] = []
    for pairs, subjects in sorted(alike.items(), key=lambda item: (-len(item[1]), -len(item[0]))):
        for known, members in clusters:
            shared = [known[aspect] == label for aspect, label in pairs if aspect in known]
            if shared and all(shared):
                known.update(pairs)
                members += subjects
                break
        else:
            clusters.append((dict(pairs), subjects))
    return [members for _, members in clusters]
