"""Convert damaged copies of real captures until time runs out. `sanitized` runs this.

Each case follows from its seed alone: `python -m tests.fuzz.mutating FOLDER SEED 0` repeats one.
"""

import faulthandler
import logging
import random
import sys
import time
import traceback
from itertools import count
from pathlib import Path

import tracekit
from tests.support.environment import SAMPLES, SHARED, unpacked
from tests.support.samples import sample_bytes

LARGEST_ORIGINAL_BYTES = 1_400_000
HANG_SECONDS = 60
EXTREMES = (b"\0" * 8, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"\1\0\0\0", b"\xf8\xff")
SHARED_FAMILIES = {
    "pcap": ["corpus/pcap/*.pcap", "corpus/pcap/*.pcapng"],
    "perf": ["corpus/perf/*.data", "captures/extras/perf-variants/*.data"],
    "perf-script": ["labs/linux/formats/perf-script.txt"],
    "xentrace": ["captures/extras/xentrace-*/xentrace.bin"],
    "spans": ["corpus/spans/*.json", "corpus/spans/*.jsonl"],
}


def originals():
    """Group real captures by format, so that each format gets an equal share of the cases."""
    families = {
        family: [
            path.read_bytes()
            for pattern in patterns
            for path in sorted(SHARED.glob(pattern))
            if path.is_file() and ".expected" not in path.name
            if path.stat().st_size <= LARGEST_ORIGINAL_BYTES
        ]
        for family, patterns in SHARED_FAMILIES.items()
    }
    for path in sorted(SAMPLES.glob("*/*.*.zst")):
        family = next(name for name in families if name in path.name)
        families[family].append(sample_bytes(str(path.relative_to(SAMPLES).with_suffix(""))))
    for family, pattern in (("trace.dat", "*.dat"), ("ftrace text", "*.txt")):
        families[family] = [path.read_bytes() for path in sorted(unpacked("ftrace").glob(pattern))]
    protocols = sorted(unpacked("protocols").rglob("*.pcap"))
    families["protocols"] = [path.read_bytes() for path in protocols]
    families["spans"].append((unpacked("protocols") / "cases/collector-zstd.json").read_bytes())
    for family, pattern in (("chrome", "*.json"), ("perfetto", "*.pftrace")):
        paths = sorted(unpacked("applications").glob(pattern))
        families[family] = [path.read_bytes() for path in paths if ".expected" not in path.name]
    families["perf"].append((unpacked("deferred-chains") / "deferred.perf.data").read_bytes())
    return [family for family in families.values() if family]


def mutated(original, chance):
    data = bytearray(original)
    for _ in range(chance.choice([1, 2, 5, 20, 200])):
        # Headers and trailing sections steer everything else, so the ends are hit more often.
        near = min(len(data), chance.choice([300, 4000, 40_000, len(data)]))
        at = chance.randrange(near) if chance.random() < 0.7 else -1 - chance.randrange(near)
        at %= len(data)
        match chance.randrange(8):
            case 0 | 1:
                data[at] ^= 1 << chance.randrange(8)
            case 2 | 3:
                data[at] = chance.randrange(256)
            case 4 | 5 | 6:
                patch, at = chance.choice(EXTREMES), at & ~chance.choice([1, 3, 7])
                data[at : at + len(patch)] = patch
            case _:
                start = chance.randrange(len(data))
                data[at : at + chance.randrange(64)] = data[
                    start : start + 1 + chance.randrange(64)
                ]
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.2 else data)


def exercise(path, suffix):
    """Anything but rows or our own error is a find."""
    try:
        tracekit.load(path).write(path.with_suffix(suffix), all_events=True)
    except tracekit.TracekitError as error:
        if "the query failed" in str(error):
            raise


def main(folder, first_seed, seconds):
    logging.disable()
    families, deadline, finds = originals(), time.monotonic() + seconds, 0
    for seed in count(first_seed):
        chance = random.Random(seed)
        case = folder / f"case-{seed}"
        case.write_bytes(mutated(chance.choice(chance.choice(families)), chance))
        suffix = chance.choice([".pftrace", ".pftrace", ".json"])
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            exercise(case, suffix)
            case.unlink()
        except Exception:
            finds += 1
            print(f"{case}:\n{traceback.format_exc(-3)}", flush=True)
        case.with_suffix(suffix).unlink(missing_ok=True)
        if time.monotonic() > deadline:
            print(f"{seed - first_seed + 1} cases, {finds} finds")
            return finds
    return None


if __name__ == "__main__":
    sys.exit(bool(main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))))
