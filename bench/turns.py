"""Two long runs timed in short turns, so that a machine whose speed drifts treats them alike."""

import json
import select
import signal
import subprocess
import time
from contextlib import ExitStack

TURN_SECONDS = 1


def in_turns(commands, data, when_ready):
    """Each command prints a line when it is ready, waits for `data`, and prints its facts as JSON.

    Its `seconds` become the sum of its turns.
    """
    with ExitStack() as stack:
        running, seconds, facts = {}, dict.fromkeys(commands, 0.0), {}
        for name, command in commands.items():
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            running[name] = process
        for process in running.values():
            process.stdout.readline()
        when_ready()
        while running:
            for name, process in list(running.items()):
                start = time.perf_counter()
                process.send_signal(signal.SIGCONT)
                if not process.stdin.closed:
                    process.stdin.write(json.dumps(data).encode())
                    process.stdin.close()
                finished = select.select([process.stdout], [], [], TURN_SECONDS)[0]
                seconds[name] += time.perf_counter() - start
                if finished:
                    facts[name] = json.load(running.pop(name).stdout) | {"seconds": seconds[name]}
                else:
                    process.send_signal(signal.SIGSTOP)
    return {name: facts[name] for name in commands}
