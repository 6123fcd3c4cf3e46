"""Names for addresses, from kallsyms, ELF files and the maps of JIT compilers."""
