"""The layouts of xentrace records. Every number is little-endian, on x86 and Arm alike."""
