"""Windows and records. The file has no header of its own: it is a run of windows."""

from construct import BitsInteger, BitStruct, ByteSwapped, Int32ul, Int64sl, Struct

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
