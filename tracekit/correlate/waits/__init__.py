"""Lay each hop over the states of the vCPU and the thread that had the packet."""
