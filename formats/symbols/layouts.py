"""The ELF records that come in bulk, keyed by the file's word size in bits."""

import construct as c

_SYMBOL_INFO = c.BitStruct("binding" / c.Nibble, "type" / c.Nibble)
_SYMBOL_OTHER = c.BitStruct(c.Padding(6), "visibility" / c.BitsInteger(2))

SYMBOL = {
    32: c.Struct(
        "st_name" / c.Int32ul,
        "st_value" / c.Int32ul,
        "st_size" / c.Int32ul,
        "st_info" / _SYMBOL_INFO,
        "st_other" / _SYMBOL_OTHER,
        "st_shndx" / c.Int16ul,
    ),
    64: c.Struct(
        "st_name" / c.Int32ul,
        "st_info" / _SYMBOL_INFO,
        "st_other" / _SYMBOL_OTHER,
        "st_shndx" / c.Int16ul,
        "st_value" / c.Int64ul,
        "st_size" / c.Int64ul,
    ),
}

REL = {
    32: c.Struct(
        "r_offset" / c.Int32ul,
        "r_info" / c.ByteSwapped(c.BitStruct("symbol" / c.BitsInteger(24), c.Padding(8))),
    ),
    64: c.Struct(
        "r_offset" / c.Int64ul,
        "r_info" / c.ByteSwapped(c.BitStruct("symbol" / c.BitsInteger(32), c.Padding(32))),
    ),
}
RELA = {
    32: c.Struct(*REL[32].subcons, "r_addend" / c.Int32ul),
    64: c.Struct(*REL[64].subcons, "r_addend" / c.Int64ul),
}

# `jmp *displacement(%rip)`, with which an x86-64 PLT entry leaves.
X86_64_JUMP_OPCODE = b"\xff\x25"
X86_64_JUMP = c.Struct(c.Const(X86_64_JUMP_OPCODE), "displacement" / c.Int32sl)

STB_GLOBAL, STB_WEAK = 1, 2
STT_NOTYPE, STT_OBJECT, STT_FUNC, STT_GNU_IFUNC = 0, 1, 2, 10
STV_INTERNAL, STV_HIDDEN = 1, 2
SHN_LORESERVE = 0xFF00
SHF_ALLOC, SHF_EXECINSTR = 2, 4
