"""Where CPU time and hardware events went, across the machines of a trace.

`accounting.build_profile` weighs every sample, and `off_cpu` every wait of a thread. `breakdown`,
`callers`, `comparison` and `paths` read either result. `hypervisor` summarises a hypervisor's
trace, and needs no samples.
"""
