"""What users are told about clocks that could not be placed well."""

from tracekit.model.diagnostics import Problem

UNALIGNED = Problem(
    "clock_unaligned",
    "warning",
    "nothing ties its clock to that of {reference}, so it is placed {how}. Next time, {advice}; "
    "for now, --offset {name}=DURATION moves it",
)
SERVICES_UNALIGNED = Problem(
    UNALIGNED.code,
    "info",
    "no call ties some of its services to the rest, so their times are taken as stated",
)
UNCORRELATED = Problem(
    "clock_as_stated", "info", "with --no-correlate it is not aligned, but placed {how}"
)
AMBIGUOUS = Problem("clock_ambiguous", "warning", "it is only placed {how}: {doubt}")
ONE_SIDED = Problem(
    "clock_one_sided",
    "warning",
    "the evidence bounds its clock from one side only, so it is placed as if the fastest packet "
    "took no time. Next time, capture traffic in both directions: one ping is enough",
)
GUESSED_WAY = Problem(
    "clock_one_sided",
    "warning",
    "packets went one way only, and nothing says which. It is placed by a guess from their "
    "delays, and may be early or late by as long as one took. Next time, capture traffic in both "
    "directions: one ping is enough",
)
STEPPED = Problem(
    "clock_stepped",
    "warning",
    "its clock, or that of {root}, was stepped {count} time(s), by up to {seconds:+.6f} s; records "
    "next to a step have a larger error, which the table `clocks` gives",
)
WANDERS = Problem(
    "clock_wanders",
    "info",
    "its clock wanders against that of {root}, and is placed in {count} pieces",
)

# What would have tied a source to the rest.
ADVICE_RATE = "save `xl info` beside the xentrace, or give the counter's rate with --tsc-hz"
ADVICE_XENTRACE = (
    "record scheduler events (`xentrace -e 0x2f000`) and, at the same time in dom0, "
    "`perf record -a -k CLOCK_MONOTONIC`"
)
ADVICE_PACKETS = "capture the same traffic, in both directions, on both machines: a ping is enough"
ADVICE_PERF = (
    "run `perf record` with `-k CLOCK_MONOTONIC`, and capture traffic that its machine exchanges "
    "with the other on both"
)
