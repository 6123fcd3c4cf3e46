"""Which machine each Xen domain is, whether or not it recorded anything."""

from collections import Counter

from tracekit.model.tables import Tables


class DomainNames:
    """A domain takes its machine's name, else its name in `xl list`, else one such as `dom3`."""

    def __init__(self, tables: Tables) -> None:
        machines, domains = tables.rows("machines"), tables.rows("_domains")
        sampled = {row["machine"] for row in tables.rows("_sampled_events")}
        self._names = {
            (row["host"], row["domain"]): row["machine"]
            # Of two machines that claim one domain, the later is kept.
            for row in sorted(machines, key=lambda row: row["machine"] in sampled)
        }
        others = {
            (row["machine"], row["domain"]): row["name"] or f"dom{row['domain']}"
            for row in domains
            if (row["machine"], row["domain"]) not in self._names
        }
        uses = Counter([*others.values(), *(row["machine"] for row in machines)])
        for (host, domain), name in others.items():
            self._names[host, domain] = name if uses[name] == 1 else f"{host}/dom{domain}"

    def of(self, host: str, domain: int) -> str:
        return str(self._names.get((host, domain), f"{host}/dom{domain}"))
