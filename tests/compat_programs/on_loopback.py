"""Runs the program in its arguments on the real package, kept to loopback."""

import runpy
import sys

from benchmarks import loopback

if __name__ == "__main__":
    loopback.install()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
