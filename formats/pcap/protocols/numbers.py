"""The headers that are decoded, and the assigned numbers by which one announces the next."""

from enum import Enum, auto


class Header(Enum):
    ETHERNET = auto()
    VLAN = auto()
    VN_TAG = auto()
    LLC = auto()
    MPLS = auto()
    SLL = auto()
    SLL2 = auto()
    LOOPBACK = auto()
    NFLOG = auto()
    NFLOG_ATTRIBUTE = auto()
    PPPOE = auto()
    PPP = auto()
    CISCO_HDLC = auto()
    RADIOTAP = auto()
    PPI = auto()
    WIFI = auto()
    PADDED_WIFI = auto()
    ARP = auto()
    IP = auto()
    IPV4 = auto()
    IPV6 = auto()
    EXTENSION = auto()
    FRAGMENT = auto()
    AUTHENTICATION = auto()
    TCP = auto()
    UDP = auto()
    ICMP = auto()
    ICMPV6 = auto()
    GRE = auto()
    VXLAN = auto()
    GENEVE = auto()
    L2TP = auto()
    ERSPAN_III = auto()
    GTP = auto()
    GTP_EXTENSION = auto()
    # An encapsulation that is not decoded, but counted.
    UNOPENED = auto()


LINK_TYPES = {
    1: Header.ETHERNET,
    **dict.fromkeys((0, 108), Header.LOOPBACK),
    **dict.fromkeys((9, 50), Header.PPP),
    # Raw IP was 12 or 14, depending on the system, before it became 101.
    **dict.fromkeys((12, 14, 101, 228, 229), Header.IP),
    51: Header.PPPOE,
    104: Header.CISCO_HDLC,
    105: Header.WIFI,
    113: Header.SLL,
    127: Header.RADIOTAP,
    192: Header.PPI,
    239: Header.NFLOG,
    276: Header.SLL2,
}

ETHER_TYPES = {
    0x0800: Header.IPV4,
    0x86DD: Header.IPV6,
    0x0806: Header.ARP,
    **dict.fromkeys((0x8100, 0x88A8, 0x9100), Header.VLAN),
    **dict.fromkeys((0x8847, 0x8848), Header.MPLS),
    0x8864: Header.PPPOE,
    0x880B: Header.PPP,
    0x6558: Header.ETHERNET,
    0x8926: Header.VN_TAG,
}

# These carry no IP: Wake-on-LAN, DECnet MOP, RARP, AppleTalk, IPX, flow control, LACP, PPPoE
# discovery, EAPOL, LLDP, PTP, CFM and loop tests. Any other unknown type may hide some.
FINAL_ETHER_TYPES = (
    *(0x0842, 0x6001, 0x6002, 0x8035, 0x809B, 0x80F3, 0x8137, 0x8808, 0x8809, 0x8863, 0x888E),
    *(0x88CC, 0x88F7, 0x8902, 0x9000),
)

# IPv6 has a different number on Linux, Windows, NetBSD, FreeBSD and macOS.
ADDRESS_FAMILIES = {2: Header.IPV4, **dict.fromkeys((10, 23, 24, 28, 30), Header.IPV6)}

PPP_PROTOCOLS = {0x21: Header.IPV4, 0x57: Header.IPV6, 0x281: Header.MPLS, 0x283: Header.MPLS}

IP_VERSIONS = {4: Header.IPV4, 6: Header.IPV6}

HOP_BY_HOP = 0

IPV4_PROTOCOLS = {
    1: Header.ICMP,
    4: Header.IPV4,
    6: Header.TCP,
    17: Header.UDP,
    41: Header.IPV6,
    47: Header.GRE,
    51: Header.AUTHENTICATION,
    58: Header.ICMPV6,
    137: Header.MPLS,
    143: Header.ETHERNET,
}

# ESP, EtherIP, IPComp and L2TP version 3.
UNOPENED_PROTOCOLS = (50, 97, 108, 115)

IPV6_PROTOCOLS = {
    **IPV4_PROTOCOLS,
    **dict.fromkeys((HOP_BY_HOP, 43, 60), Header.EXTENSION),
    44: Header.FRAGMENT,
}

L2TP_PORT = 1701

# By destination port. Linux uses 8472 for VXLAN unless told otherwise; 4790 is VXLAN-GPE.
UDP_TUNNELS = {
    **dict.fromkeys((4789, 4790, 8472), Header.VXLAN),
    6081: Header.GENEVE,
    4754: Header.GRE,
    2152: Header.GTP,
    L2TP_PORT: Header.L2TP,
}

ERSPAN_FRAME_TYPES = {0: Header.ETHERNET, 2: Header.IP}

VXLAN_ETHERNET = 3
VXLAN_PROTOCOLS = {1: Header.IPV4, 2: Header.IPV6, VXLAN_ETHERNET: Header.ETHERNET, 5: Header.MPLS}
