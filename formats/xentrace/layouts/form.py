"""How an event's payload is declared. Each field is an unsigned word unless it says otherwise."""

from dataclasses import dataclass

import construct as c

U8, U16, U32, U64, S32 = c.Int8ul, c.Int16ul, c.Int32ul, c.Int64ul, c.Int32sl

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
    layout: c.Struct
    since: int = VERSIONS[0]
    until: int = VERSIONS[-1]
    open_ended: bool = False


EMPTY = c.Struct()
