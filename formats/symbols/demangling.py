"""C++ and Rust names as perf prints them: with their scope, without parameters or hashes."""

import re

# The GNU demangler keeps the ABI's four abbreviations, except in their own constructors and
# destructors. The space that parts two closing brackets goes with the bracket before it.
_ABBREVIATED = re.compile(
    r"std::basic_(?:(string)<char, std::char_traits<char>, std::allocator<char> >"
    r"|(istream|ostream|iostream)<char, std::char_traits<char> >)(?!::~?basic_)(?: (?=>))?"
)


def demangled(name: str) -> str:
    """Return `name` itself unless it is a well-formed C++ or Rust symbol."""
    if not name.startswith(("_Z", "_R")):
        return name
    import demangle

    try:
        parts = demangle.signature(name, style="gnu")
    except demangle.DemanglingError:
        return name
    # Thunks and the like are named after a whole declaration, parameters included.
    text = parts.demangled if parts.special else parts.qualified_name
    return _ABBREVIATED.sub(lambda match: f"std::{match[1] or match[2]}", text)
