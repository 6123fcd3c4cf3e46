"""How setuptools builds the kernels. Only `pyproject.toml` refers to this."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools.command.build_ext import build_ext


class BuildKernels(build_ext):
    """Uses every core, and compiles Cython's support code, which dwarfs a kernel, only once."""

    def build_extensions(self) -> None:
        self.parallel = cores = os.cpu_count() or 1
        # Cython is not thread-safe, so it runs first, in processes.
        translated = cythonize(
            self.extensions,
            nthreads=cores,
            build_dir=self.build_temp,
            include_path=[self._installed_names()],
            shared_utility_qualified_name="tracekit._kernel_support",
        )
        sources = {kernel.name: kernel.sources for kernel in translated}
        for kernel in self.extensions:
            kernel.sources = sources[kernel.name]
            if "CFLAGS" not in os.environ:
                # Python's own flags ask for debug information, which costs a third of the time.
                kernel.extra_compile_args = ["-g0"]
        super().build_extensions()

    def _installed_names(self) -> str:
        """Return a folder in which `cimport` finds `formats/` as `tracekit.formats`."""
        folder = Path(self.build_temp, "include")
        (link := folder / "tracekit/formats").parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(Path("formats").resolve())
        return str(folder)
