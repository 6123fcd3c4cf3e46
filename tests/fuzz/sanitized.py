"""Fuzz a copy of tracekit whose kernels are built with AddressSanitizer: `make fuzz`. Needs gcc."""

import argparse
import os
import subprocess
import sys
import sysconfig

from tests.support.environment import ROOT

BUILD = ROOT / "build/fuzz"


def build():
    flags = "-fsanitize=address -fno-omit-frame-pointer -fwrapv -g -O1"
    setup = "import setuptools; setuptools.setup()"
    places = ["--build-base", BUILD / "work", "--build-lib", BUILD / "lib"]
    subprocess.run(
        [sys.executable, "-c", setup, "--quiet", "build", *places],
        check=True,
        cwd=ROOT,
        env=os.environ | {"CC": "gcc", "CFLAGS": flags, "LDFLAGS": "-fsanitize=address"},
    )


def runtime_library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", default="600")
    parser.add_argument("--seed", default="0", help="the first case")
    arguments = parser.parse_args()
    build()
    cases = BUILD / "cases"
    cases.mkdir(exist_ok=True)
    print(f"A case that fails stays in {cases}", flush=True)
    environment = os.environ | {
        # The sanitizer must find the C++ runtime loaded, or Arrow's exceptions abort.
        "LD_PRELOAD": " ".join(map(runtime_library, ("libasan.so", "libstdc++.so"))),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        # Pooled allocators would hide an overrun from the sanitizer.
        "PYTHONMALLOC": "malloc",
        "ARROW_DEFAULT_MEMORY_POOL": "system",
        "PYTHONPATH": os.pathsep.join(
            map(str, (BUILD / "lib", ROOT, sysconfig.get_path("purelib")))
        ),
    }
    command = [sys.executable, "-S", "-P", "-m", "tests.fuzz.mutating", cases]
    return subprocess.call([*command, arguments.seed, arguments.seconds], env=environment)


if __name__ == "__main__":
    sys.exit(main())
