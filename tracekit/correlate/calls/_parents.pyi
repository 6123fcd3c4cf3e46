from tracekit.columns.arrow import Int64s

def choose_parents(
    start: Int64s,
    end: Int64s,
    service: Int64s,
    server: Int64s,
    client: Int64s,
    read: Int64s,
    replier: Int64s,
    sender: Int64s,
    server_process: Int64s,
    client_process: Int64s,
) -> tuple[Int64s, Int64s]:
    """Choose each exchange's parent among those that enclose it and whose `server` is its `client`.

    Exchanges are in order of `start`. Servers and clients are small numbers, and -1 is unknown.
    Candidates are ranked by these tests, of which the first that differs decides:

    1. The thread that sent the call replied to it; or else no process tells against it.
    2. It had been read, and had no other call in flight.
    3. It had not called this service yet.
    4. It came first.

    Return each one's parent or -1, and the evidence: 0 if the last two tests had to decide or the
    processes differ, 2 if the thread did, and otherwise 1.
    """
