"""Where CPU time and hardware events went, across the machines of a trace.

`accounting.build_profile` weighs every sample. `breakdown`, `comparison` and `paths` read its
result. `hypervisor` summarises a hypervisor's trace, and needs no samples.
"""
