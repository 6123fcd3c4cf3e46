"""The guests of a KVM host, from its own capture."""

from tracekit.formats.linux.interpreters.kvm.interpreter import Guests

__all__ = ["Guests"]
