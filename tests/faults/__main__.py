"""Runs many seeded faults: python -m tests.faults [--count 100] [--seed 0]"""

import argparse
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.faults.campaign import Campaign, draw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--count", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

folder, began = Path(tempfile.mkdtemp(prefix="tfos-faults-")), time.monotonic()
print(f"Logs are in {folder}, which is kept if a check fails", flush=True)
with Campaign(folder, args.seed, partial(print, flush=True)) as campaign:
    passed = list(campaign.inject(draw(args.count, args.seed)))
shutil.rmtree(folder)
minutes = (time.monotonic() - began) / 60
print(f"{len(passed)} faults fired, and every run ended bit-identical, in {minutes:.0f} minutes")
