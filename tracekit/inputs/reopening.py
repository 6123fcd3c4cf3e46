"""Finding a trace's captures again after their temporary copies are gone."""

import os
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tracekit.errors import InputError
from tracekit.inputs.contents import Contents, Walker
from tracekit.inputs.files import saved_stream
from tracekit.inputs.naming import NamedCapture
from tracekit.inputs.workspace import Workspace
from tracekit.model.diagnostics import DiagnosticLog


class Originals:
    """Where each source came from. A pipe cannot be read twice, so its copy stays open, unnamed."""

    def __init__(
        self,
        inputs: Sequence[str | os.PathLike[str]],
        contents: Sequence[Contents],
        captures: Sequence[NamedCapture],
        walker: Walker,
    ) -> None:
        self._readers = walker.readers
        paths = [walker.pipes.get(given, Path(given).absolute()) for given in inputs]
        homes = {
            found.file: path
            for path, each in zip(paths, contents, strict=True)
            for found in each.captures
        }
        self._places = {c.source: (homes[c.found.file], c.found.relative) for c in captures}
        held = ExitStack()
        weakref.finalize(self, held.close)
        needed = {path for path, _ in self._places.values()}.intersection(walker.pipes.values())
        self._pipes = {path: held.enter_context(path.open("rb")) for path in needed}

    @contextmanager
    def opened(self, sources: Collection[str]) -> Iterator[dict[str, Path]]:
        """Give the path of each source's plain content, unpacking whatever must be."""
        # The first reading has reported all damage.
        workspace = Workspace(DiagnosticLog())
        try:
            found = {
                (path, capture.relative): capture.file
                for path in {self._places[source][0] for source in sources}
                for capture in self._contents(path, workspace).captures
            }
            if gone := [source for source in sources if self._places[source] not in found]:
                raise InputError(gone[0], "it is gone since it was read", "load the trace again")
            yield {source: found[self._places[source]].unpacked() for source in sources}
        finally:
            workspace.close()

    def _contents(self, path: Path, workspace: Workspace) -> Contents:
        if pipe := self._pipes.get(path):
            pipe.seek(0)
            path = saved_stream(pipe, path.name, workspace)
        return Walker(self._readers, workspace).contents_of(path)
