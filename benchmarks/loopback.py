"""Keeps tensorflowonspark on loopback; left alone, it finds its address by a route to the internet.

Run as a module, this is Spark's Python daemon, so every executor's workers inherit the change.
"""

import runpy

from tensorflowonspark import util


def install() -> None:
    util.get_ip_address = loopback_address


def loopback_address() -> str:
    return "127.0.0.1"


def is_installed() -> bool:
    return util.get_ip_address.__name__ == loopback_address.__name__


if __name__ == "__main__":
    install()
    runpy.run_module("pyspark.daemon", run_name="__main__")
