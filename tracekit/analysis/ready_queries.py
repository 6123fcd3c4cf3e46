"""Queries that can be run by name. Each works on one trace and on an archive."""

import os
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from tracekit.errors import UsageError


@dataclass(frozen=True)
class ReadyQuery:
    answers: str
    sql: str


def _per_trace(*columns: str) -> str:
    """Select these columns, and `trace` where there is one."""
    return f"columns('^(trace|{'|'.join(columns)})$')"


READY_QUERIES = {
    "sources": ReadyQuery("What was captured?", "from sources order by all"),
    "problems": ReadyQuery(
        "What was lost, damaged or guessed?",
        "from diagnostics where severity <> 'info' order by all",
    ),
    "events": ReadyQuery(
        "Which events are the most frequent?",
        "select name, count(*) as count from events group by all order by count desc, name",
    ),
    "syscalls": ReadyQuery(
        "Which system calls take the most time?",
        """select name, count(*) as calls, sum(dur)::bigint as total_ns, max(dur) as longest_ns
        from slices where category = 'syscall' group by all order by total_ns desc, name""",
    ),
    "symbols": ReadyQuery(
        "Which 50 functions were sampled most, for each sampled event but tracepoints?",
        """select event, module, symbol, count(*) as samples from samples
        where event in (select event from _sampled_events where kind <> 'tracepoint')
        group by event, module, symbol
        qualify row_number() over (partition by event order by count(*) desc, module, symbol) <= 50
        order by event, samples desc, module, symbol""",
    ),
    "talkers": ReadyQuery(
        "Which 50 pairs of addresses sent the most? Each capture of a packet counts",
        """select src, dst, count(*) as packets, sum(len)::bigint as bytes from packets
        where src is not null group by all order by bytes desc, src, dst limit 50""",
    ),
    "latency": ReadyQuery(
        "How long did each server take to answer?",
        f"""select {_per_trace("protocol", "dst", "dst_port")}, count(*) as requests,
        count(*) - count(dur) as unanswered, quantile_disc(dur, 0.5) as p50_ns,
        quantile_disc(dur, 0.99) as p99_ns, max(dur) as longest_ns
        from exchanges group by all order by all""",
    ),
    "slowest": ReadyQuery(
        "Which 20 exchanges were the slowest?",
        "from exchanges where dur is not null order by dur desc, ts limit 20",
    ),
    "waits": ReadyQuery(
        "Who waited, for what, and who held the CPU?",
        """select machine, kind, holder_machine, count(*) as count, sum(dur)::bigint as total_ns
        from waits group by all order by total_ns desc, machine, kind, holder_machine""",
    ),
    "steal": ReadyQuery(
        "How long did each domain wait for a physical CPU?",
        f"""select {_per_trace("machine", "domain")},
        sum(dur) filter (state = 'running')::bigint as running_ns,
        sum(dur) filter (state = 'runnable')::bigint as runnable_ns,
        max(dur) filter (state = 'runnable') as longest_wait_ns
        from (from vcpu_states union all by name from _vcpu_edge_states)
        group by all order by all""",
    ),
    "verdicts": ReadyQuery(
        "Why was each service slow?",
        f"""select {_per_trace("rank", "protocol", "dst", "dst_port")},
        exchanges, slow, unanswered, cause, culprit, delay_ns, share from verdicts order by all""",
    ),
    "causes": ReadyQuery(
        "Which causes come first in how many traces, and where is each at its worst?",
        f"""select cause, count(*) as traces, sum(delay_ns)::bigint as delay_ns,
        first({_per_trace("dst", "dst_port", "culprit")} order by delay_ns desc, message)
            as '\\1'
        from verdicts where rank = 1 group by cause
        order by cause = 'healthy', traces desc, delay_ns desc, cause""",
    ),
    "connections": ReadyQuery(
        "Which 20 connections had the most retransmissions, zero windows and resets?",
        f"""select {_per_trace("connection", "src", "src_port", "dst", "dst_port", "dur")},
        client_bytes, server_bytes, rtt_ns, retransmissions, zero_windows, resets, outcome
        from connections where retransmissions + zero_windows + resets > 0
        order by retransmissions + zero_windows + resets desc, ts, connection limit 20""",
    ),
    "findings": ReadyQuery("Which problems were named?", "from findings order by all"),
}

_ONE_WORD = re.compile(r"[\w-]+")


def sql_file(given: str) -> Path | None:
    """Return the file that `@FILE` or `FILE.sql` names."""
    if given.startswith("@"):
        return Path(given[1:])
    is_path = given.endswith(".sql") and (len(given.split()) == 1 or os.path.isfile(given))  # noqa: PTH113
    return Path(given) if is_path else None


def resolve_query(given: str) -> str:
    """Return the SQL that `given` is, names, or names the file of."""
    if file := sql_file(given):
        try:
            return file.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8 text")
            raise UsageError(f"cannot read the SQL in {file}: {cause}") from error
    if given in READY_QUERIES:
        return READY_QUERIES[given].sql
    if _ONE_WORD.fullmatch(given) and given.lower() not in ("describe", "show"):
        nearest = ", ".join(get_close_matches(given, READY_QUERIES) or READY_QUERIES)
        raise UsageError(f"there is no ready query {given}; give SQL, or try {nearest}")
    return given
