"""How much of a capture is read or held. docs/formats/pcap.md says what happens past each."""

# 32 times the largest packet, which is BIG TCP's 512 KiB.
MAX_RECORD_BYTES = 16 << 20
# Tags, labels, tunnels and NFLOG attributes all count. Two tunnels take about a dozen.
MAX_HEADERS = 64
# pcapng defines fewer than 20 options for any block.
MAX_OPTIONS = 256
# Budgets for memory: each of these holds up to about a kilobyte.
MAX_INTERFACES = MAX_CONNECTIONS = MAX_OPEN_QUERIES = 1 << 16
# Segments that wait for missing bytes. This is Linux's largest send buffer by default.
MAX_HELD_BYTES = 4 << 20
MAX_HELD_PIECES = 4096
# Twice the head that nginx accepts by default.
MAX_HEAD_BYTES = 64 << 10
# Unanswered requests on one connection. Redis's manual advises pipelines of 10,000 commands.
MAX_PIPELINED = 16384
# Entries of an HPACK table: all that fit in the 64 KiB that browsers offer, at 32 bytes or more.
MAX_HEADER_TABLE_ENTRIES = 2048
# The bytes of a statement in which its first keyword is sought, behind any comments.
MAX_STATEMENT_BYTES = 4096
# The prepared statements of one connection. MySQL allows a server about as many by default.
MAX_STATEMENTS = 16384
