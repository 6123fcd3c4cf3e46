"""Windows, records, and how a payload is declared. A file is a run of windows, with no header."""

from dataclasses import dataclass

from construct import (
    BitsInteger,
    BitStruct,
    ByteSwapped,
    Int8ul,
    Int16ul,
    Int32sl,
    Int32ul,
    Int64sl,
    Int64ul,
    Struct,
)

# A window's header is itself a record: event 0x1f003, untimed, with two words.
WINDOW_MARK = 0x2001F003
SIGNATURE: bytes = Int32ul.build(WINDOW_MARK)

WINDOW = Struct("mark" / Int32ul, "cpu" / Int32ul, "length" / Int32ul)

# A record is this header, a timestamp if it is timed, and then its words.
HEADER = Struct(
    "bits"
    / ByteSwapped(
        BitStruct("timed" / BitsInteger(1), "words" / BitsInteger(3), "event" / BitsInteger(28))
    )
)
TIMESTAMP = Struct("cycles" / Int64sl)
WORD = Struct("word" / Int32ul)

# Each class of event has one of these bits to itself.
CLASS_BITS = 0x0FFF0000
HVM_CLASS = 0x00080000
PV_CLASS = 0x00200000
SHADOW_CLASS = 0x00400000
GUEST_CLASS = 0x08000000

LOST_RECORDS = 0x1F001
# Fills the end of a ring with stale words, which can look like records.
PADDING = 0x1F002


U8, U16, U32, U64, S32 = Int8ul, Int16ul, Int32ul, Int64ul, Int32sl

# Fields named `domain` and `vcpu` say which vCPU a record is about.
DOMAIN_VCPU = ("domain" / U32, "vcpu" / U32)
ID = ("vcpu" / U16, "domain" / U16)
REVERSED_ID = ("domain" / U16, "vcpu" / U16)

# Xen 4.4 to 4.22, by minor number.
VERSIONS = range(4, 23)


@dataclass(frozen=True)
class Form:
    """One payload of the event `name`, which has one id or several.

    A form is chosen by id and word count. The versions that write it, from `since` to `until`,
    matter only where two forms share both. An `open_ended` form may have more words.
    """

    name: str
    ids: int | tuple[int, ...]
    layout: Struct
    since: int = VERSIONS[0]
    until: int = VERSIONS[-1]
    open_ended: bool = False


EMPTY = Struct()
