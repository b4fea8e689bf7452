"""Time and peak memory of reading users' data, at one size and at ten times that size.

    python tests/benchmarks/own_data.py [--images 2000]

Each case runs in a process of its own, builds the stream and fetches every example once. Needs Linux.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

SHAPE = (48, 48, 3)


def write(folder, count):
    images = np.random.default_rng(0).integers(0, 256, (count, *SHAPE), dtype=np.uint8)
    labels = np.arange(count) % 10
    for label in range(10):
        (folder / "png" / str(label)).mkdir(parents=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / "png" / str(number % 10) / f"{number}.png", compress_level=1)
    np.savez(folder / "plain.npz", x=images, y=labels)
    np.savez_compressed(folder / "compressed.npz", x=images, y=labels)


def peak_mb():
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def measure(path, memory_mb):
    import torch

    from crwn_avalanche.data.assembly import build_stream
    from crwn_avalanche.data.options import Options
    from crwn_avalanche.data.sources import read_source

    torch.set_num_threads(1)
    before, start = peak_mb(), time.perf_counter()
    options = Options(memory_mb=memory_mb)
    stream = build_stream(path.name, read_source(path, options), options)
    for task in (*stream.train, *stream.test):
        for rows in torch.randperm(len(task)).split(128):
            task.inputs(rows)
    print(json.dumps([time.perf_counter() - start, peak_mb() - before]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(Path(arguments.measure[0]), float(arguments.measure[1]))
    counts = (arguments.images, 10 * arguments.images)
    print(f"{counts[0]:,} and {counts[1]:,} images of {SHAPE}; memory is the peak's growth after the imports")
    print(f"{'data':16}{'mode':10}{'seconds':>16}{'ratio':>7}{'MiB':>16}")
    with tempfile.TemporaryDirectory() as scratch:
        for count in counts:
            write(Path(scratch, str(count)), count)
        for name, memory_mb in (("png", 1024), ("png", 0), ("plain.npz", 0), ("compressed.npz", 0)):
            commands = (
                [sys.executable, __file__, "--measure", f"{scratch}/{n}/{name}", str(memory_mb)]
                for n in counts
            )
            (short, low), (long, high) = (json.loads(subprocess.check_output(each)) for each in commands)
            mode = "kept" if memory_mb else "streamed"
            print(f"{name:16}{mode:10}{short:8.2f}{long:8.2f}{long / short:7.1f}{low:8.0f}{high:8.0f}")


if __name__ == "__main__":
    main()
