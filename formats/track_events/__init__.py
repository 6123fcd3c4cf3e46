"""Track events: what Chrome's JSON and Perfetto's protobuf both record of an application.

A reader turns its file into `Events` on `Tracks`. A `Collector` pairs their begins and ends, binds
their flows, and emits `slices`, `counters` and `_flows`.
"""
