"""Every public capture converts to a trace that the real importer loads cleanly."""

import pytest

import tracekit
from tests.support.environment import shared
from tests.support.perfetto import importer_complaints


@pytest.mark.parametrize("family", ["pcap", "perf", "xentrace"])
def test_the_importer_has_no_complaint(family, tmp_path):
    """Each file is a machine of one trace, because starting the importer takes a second."""
    files = [
        path
        for path in shared(f"corpus/{family}").iterdir()
        if not {".expected", ".tsv", ".txt"} & set(path.suffixes)
    ]
    machines = {path.name: path.name for path in files}
    trace = tracekit.load(files, machine=machines, no_correlate=True)
    assert trace.table("sources").num_rows == len(files)
    trace.write(tmp_path / "corpus.pftrace", all_events=True)
    assert importer_complaints(tmp_path / "corpus.pftrace") == {}
