"""Times the SDK and `vivarium run` in turn, each with a full pool, and prints the seconds as JSON.

Usage: timing.py ROUNDS COMMAND...
"""

import json
import subprocess
import sys
import time

from e2b import Sandbox

ROUNDS = int(sys.argv[1])
COMMAND = sys.argv[2:]


def through_sdk():
    sandbox = Sandbox.create("pooled")
    sandbox.commands.run("true")
    sandbox.kill()


def through_run():
    subprocess.run(["vivarium", "run", "-s", "pooled", "--", *COMMAND], check=True, stdin=subprocess.DEVNULL)


def measure(action):
    while b"2 of 2 ready, 0 in use" not in subprocess.check_output(["vivarium", "status", "-s", "pooled"]):
        time.sleep(0.3)
    start = time.monotonic()
    action()
    return time.monotonic() - start


rounds = [(measure(through_sdk), measure(through_run)) for _ in range(ROUNDS + 1)]
print(json.dumps(list(zip(*rounds[1:]))))
