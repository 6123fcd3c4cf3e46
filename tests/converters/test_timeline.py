"""Lanes and grouping, against plain statements of what they promise."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from tracekit.columns.arrow import labels
from tracekit.columns.groups import distinct
from tracekit.columns.strings import used_text
from tracekit.converters.timeline.drawing import arranged
from tracekit.converters.timeline.shapes import NewTracks, Slices
from tracekit.converters.timeline.tracks import TOP, Section, Tracks

ROW = st.tuples(st.sampled_from("ab"), st.integers(-10, 20), st.integers(0, 8))


def arrange(batches):
    """Return each lane's (ts, dur) in file order, for batches of (track name, ts, dur)."""
    tracks = Tracks()

    def shapes():
        for batch in batches:
            names, ts, dur = zip(*batch, strict=True)
            ids = np.array([tracks.get(TOP, name, Section.EVENTS) for name in names], np.int32)
            yield Slices("test", ids, np.array(ts), np.array(dur), pa.array(names))

    announced, lanes = {}, defaultdict(list)
    for shape in arranged(tracks, shapes()):
        if isinstance(shape, NewTracks):
            announced |= {track.id: track for track in shape.tracks}
        else:
            for lane, ts, dur in zip(shape.track, shape.ts, shape.dur, strict=True):
                lanes[announced[lane]].append((ts, dur))
    return lanes


@given(st.lists(st.lists(ROW, min_size=1, max_size=30), max_size=5))
def test_an_importer_pairs_every_begin_with_its_own_end(batches):
    found = []
    for lane, slices in arrange(batches).items():
        edges = [(time, row) for row, (ts, dur) in enumerate(slices) for time in (ts, ts + dur)]
        edges.sort(key=lambda edge: edge[0])
        for (begin, row), (end, closed) in zip(edges[::2], edges[1::2], strict=True):
            assert row == closed
            found.append((lane.name, begin, end - begin))
    assert sorted(found) == sorted(row for batch in batches for row in batch)


@given(st.lists(st.tuples(st.just("a"), st.integers(0, 40), st.integers(1, 30)), min_size=1))
def test_one_batch_takes_no_more_lanes_than_its_deepest_overlap(rows):
    deepest = max(sum(ts <= time < ts + dur for _, ts, dur in rows) for _, time, _ in rows)
    assert len(arrange([rows])) == deepest


def test_touching_slices_share_a_lane_across_batches():
    assert len(arrange([[("a", start, end - start)] for start, end in pairwise(range(9))])) == 1


def test_distinct_rows_are_numbered_by_first_use():
    random = np.random.default_rng(1)
    wide = random.integers(0, 300, 50_000) << 40
    narrow = random.integers(-1, 300, 50_000).astype(np.int32)
    seen = {}
    expected = [seen.setdefault(row, len(seen)) for row in zip(wide, narrow, strict=True)]
    groups, firsts = distinct(wide, pa.array(narrow, mask=narrow < 0))
    assert groups.tolist() == expected
    assert firsts.tolist() == np.unique(expected, return_index=True)[1].tolist()


def test_text_codes_do_not_depend_on_the_dictionary():
    untidy = labels(np.array([3, 1, 2, -1, 3]), ["unused", "a", "b", "b"])
    for column in (untidy, pa.array(["b", "a", "b", None, "b"])):
        codes, strings = used_text(column)
        assert (codes.tolist(), strings.to_pylist()) == ([0, 1, 0, 2, 0], ["b", "a", ""])
