"""Which tables and columns a query reads, so that no others are computed or loaded."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import duckdb

from tracekit.model.schema import is_public

_WORD = re.compile(r'\w+|"((?:[^"]|"")*)"')


@dataclass(frozen=True)
class QueryNeeds:
    """Names are in lower case. It may ask for too much, never for too little."""

    # None when the query is no plain SELECT, or looks at the catalog.
    tables: frozenset[str] | None
    words: frozenset[str]
    every_column: bool

    def wants_table(self, name: str) -> bool:
        if self.tables is None:
            return is_public(name) or name.lower() in self.words
        return name.lower() in self.tables

    def columns_of(self, names: list[str]) -> list[str]:
        wanted = [
            name
            for name in names
            if name.lower() in self.words or (self.every_column and is_public(name))
        ]
        return wanted or names[:1]


def needs_of(connection: duckdb.DuckDBPyConnection, query: str) -> QueryNeeds:
    words = frozenset((match[1] or match[0]).lower() for match in _WORD.finditer(query))
    literal = query.replace("'", "''")
    ((serialized,),) = connection.execute(f"select json_serialize_sql('{literal}')").fetchall()
    try:
        tree = json.loads(serialized)
    except RecursionError:
        return QueryNeeds(None, words, every_column=True)
    nodes = list(_nodes(tree))
    references = [node for node in nodes if node.get("type") == "BASE_TABLE"]
    tables = frozenset(map(_table_name, references))
    if tree["error"] or _reads_catalog(nodes, words):
        return QueryNeeds(None, words, every_column=True)
    # In `select p from packets p`, a table's name stands for all of its columns.
    row_names = {(node["alias"] or node["table_name"]).lower() for node in references}
    every_column = any(
        node.get("class") in ("STAR", "POSITIONAL_REFERENCE")
        or node.get("ref_type") == "NATURAL"
        or node.get("type") == "PIVOT"
        or node.get("column_name_alias")
        or (node.get("class") == "COLUMN_REF" and node["column_names"][-1].lower() in row_names)
        for node in nodes
    )
    return QueryNeeds(tables, words, every_column)


def _table_name(reference: dict[str, Any]) -> str:
    schema, name = reference["schema_name"].lower(), reference["table_name"].lower()
    return str(name if schema in ("", "main", "temp") else f"{schema}.{name}")


def _reads_catalog(nodes: list[dict[str, Any]], words: frozenset[str]) -> bool:
    lists_tables = any(node.get("type") == "SHOW_REF" and not node.get("query") for node in nodes)
    names_them_in_text = any(
        node.get("function_name") in ("query", "query_table") for node in nodes
    )
    return (
        lists_tables
        or names_them_in_text
        or any(word.startswith(("information_schema", "duckdb_", "pragma_")) for word in words)
    )


def _nodes(tree: object) -> Iterator[dict[str, Any]]:
    unvisited = [tree]
    while unvisited:
        item = unvisited.pop()
        if isinstance(item, dict):
            yield item
            unvisited += item.values()
        elif isinstance(item, list):
            unvisited += item
