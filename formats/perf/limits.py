"""How much the reader takes. Each limit is far above real files, and bounds what damage costs."""

# A kernel has about 2,500 tracepoints, and each event has an id for each CPU or thread.
MAX_EVENTS = 16384
MAX_EVENT_IDS = 1 << 22
# `kernel.perf_event_max_stack` is 127 by default.
MAX_STACK_DEPTH = 4096
MAX_SECTION_BYTES = 256 << 20
MAX_EXPANSION = 2000
MAX_DAMAGED_PLACES = 1000
