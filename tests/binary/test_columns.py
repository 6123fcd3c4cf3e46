"""The bulk path reads every layout as `construct` does."""

import dataclasses
import importlib
import pkgutil

import construct as c
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracekit.formats
from tracekit.formats.binary.interning import Interner, distinct_keys, gather_text
from tracekit.formats.binary.layout import fields_of, in_byte_order
from tracekit.formats.binary.records import Records


def structs_in(value):
    if isinstance(value, c.Struct):
        yield value
    elif isinstance(value, dict):
        yield from structs_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from structs_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from structs_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def has_fixed_size(layout):
    try:
        return layout.sizeof() > 0
    except (c.SizeofError, KeyError):
        return False


def fixed_layouts(module):
    found = structs_in(vars(importlib.import_module(module)))
    return list({id(layout): layout for layout in found if has_fixed_size(layout)}.values())


LAYOUT_MODULES = [
    module.name
    for module in pkgutil.walk_packages(tracekit.formats.__path__, "tracekit.formats.")
    if "layouts" in module.name and fixed_layouts(module.name)
]


def without_adapters(layout):
    """The bulk path gives raw numbers and bytes, and checks no constant."""
    if isinstance(layout, c.Struct):
        # `construct` drops an unnamed group of fields, which the bulk path lists by member.
        members = [
            f"bits{index}" / member if isinstance(member, c.Transformed | c.Struct) else member
            for index, member in enumerate(layout.subcons)
        ]
        return c.Struct(*map(without_adapters, members))
    if isinstance(layout, c.Renamed):
        return layout.name / without_adapters(layout.subcon)
    if isinstance(layout, c.StringEncoded):
        return c.Bytes(layout.sizeof())
    return without_adapters(layout.subcon) if isinstance(layout, c.Adapter | c.Const) else layout


def leaves(parsed):
    for name, value in parsed.items():
        if isinstance(value, c.Container):
            yield from leaves(value)
        elif name != "_io":
            yield name, list(value) if isinstance(value, bytes | list) else value


def test_every_binary_format_has_layouts():
    assert {name.split(".")[2] for name in LAYOUT_MODULES} >= {"pcap", "perf", "xentrace"}


@pytest.mark.parametrize("module", LAYOUT_MODULES)
@pytest.mark.parametrize("big_endian", [False, True])
def test_columns_equal_parsed_records(module, big_endian):
    chance = np.random.default_rng(0)
    for written in fixed_layouts(module):
        layout = in_byte_order(written, big_endian)
        data = chance.integers(0, 256, layout.sizeof() + 64, np.uint8)
        offsets = chance.integers(0, 65, 20)
        records, plain = Records(layout, data, offsets), without_adapters(layout)
        parsed = [dict(leaves(plain.parse(data[offset:].tobytes()))) for offset in offsets]
        assert set(fields_of(layout)) == set(parsed[0])
        for name in fields_of(layout):
            assert records[name].tolist() == [row[name] for row in parsed], name


def test_a_field_outside_the_data_reads_as_zero():
    offsets = np.array([-(2**63), -1, 0, 2, 3, 2**63 - 1])
    records = Records(c.Struct(c.Padding(1), "x" / c.Int8ul), np.full(4, 7, np.uint8), offsets)
    assert records["x"].tolist() == [0, 0, 7, 7, 0, 0]


@given(st.lists(st.lists(st.binary(max_size=40), max_size=80), max_size=4))
def test_an_interner_numbers_keys_as_a_dict_does(calls):
    interner, expected = Interner(), {}
    for keys in calls:
        lengths = np.array([len(key) for key in keys], np.int64)
        data = np.frombuffer(b"".join(keys), np.uint8)
        ids = interner.intern(data, np.cumsum(lengths) - lengths, lengths)
        assert ids.tolist() == [expected.setdefault(key, len(expected)) for key in keys]
    assert distinct_keys(interner) == list(expected)


def test_text_ends_at_a_nul_and_keeps_bad_bytes_visible():
    data = np.frombuffer(b"ab\0c\xffxyz", np.uint8)
    assert gather_text(data, np.array([0, 4, 5]), 4).to_pylist() == ["ab", "\\xffxyz", None]
