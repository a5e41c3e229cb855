"""Crash and race scenarios for `test_storage`, run in a separate process that is safe to fork."""

import json
import os
import random
import signal
import sys
import time
import traceback
from collections import Counter
from itertools import count
from pathlib import Path

from playalike.core.storage import appending
from playalike.runtime.directory import read_agent_files, write_agent_files
from playalike.runtime.engines.log_file import LogFile
from playalike.workflows.auditing.stored_audits import replace_agent

EPISODE = [{"note": "x" * 40, "terminated": step == 299} for step in range(300)]


def start_child(function, *arguments):
    """Call `function` in a forked child, and return the child's process ID."""
    if process_id := os.fork():
        return process_id
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def kill_child(process_id):
    os.kill(process_id, signal.SIGKILL)
    assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == -signal.SIGKILL


def save_agent(files, directory):
    with replace_agent(directory) as staging:
        write_agent_files(staging, files)


def kill_saves(source, directory):
    """Kill a process that saves two agents alternately, before its k-th file operation, k < 200.

    Return how many kills came before and after the commit, and how many left a complete agent.
    """
    agents, counts = [read_agent_files(source / name) for name in "01"], Counter()
    save_agent(agents[0], directory)

    def save_until_killed(operation_count):
        operations = count()

        def count_operation(event, _):
            if (
                event.startswith(("open", "os."))
                and event != "os.kill"
                and next(operations) == operation_count
            ):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count_operation)
        for index in count(1):
            save_agent(agents[index % 2], directory)

    for operation_count in range(200):
        status = os.waitpid(start_child(save_until_killed, operation_count), 0)[1]
        assert os.waitstatus_to_exitcode(status) == -signal.SIGKILL
        counts["before commit"] += (directory / ".playalike-staging").exists()
        counts["after commit"] += (directory / ".playalike-committed").exists()
        counts["whole"] += read_agent_files(directory) in agents
    return counts


def race_saves(source, directory):
    """Read `directory` while 4 processes each add a user's file and save an agent, 50 times."""
    agents, counts = [read_agent_files(source / name) for name in "01"], Counter()
    save_agent(agents[0], directory)

    def save_repeatedly(writer):
        for index in range(50):
            (directory / f"note-{writer}-{index}").touch()
            save_agent(agents[(writer + index) % 2], directory)

    process_ids = {start_child(save_repeatedly, writer) for writer in range(4)}
    while process_ids:
        counts["reads"] += 1
        counts["whole"] += read_agent_files(directory) in agents
        process_id, status = os.waitpid(-1, os.WNOHANG)
        process_ids.discard(process_id)
        counts["saves"] += 50 * (process_id > 0 and status == 0)
    return counts


def kill_recorders(path):
    """Kill two recorders of `path` at random times. Return the number of acknowledged episodes."""
    reader, writer = os.pipe()
    rng, acknowledged_count = random.Random(0), 0

    def record_episodes(player):
        log_file = LogFile(path, player)
        while True:
            log_file.add_episode(EPISODE)
            os.write(writer, b".")

    for _ in range(100):
        recorders = [start_child(record_episodes, player) for player in "ab"]
        acknowledged_count += len(os.read(reader, 1))
        for process_id in recorders:
            time.sleep(rng.uniform(0, 0.003))
            kill_child(process_id)
        os.write(writer, b".")
        acknowledged_count += len(os.read(reader, 65_536)) - 1
    return acknowledged_count


def tear_episode(path):
    """Cause a torn write, by killing a recorder halfway through its second record."""

    class TearingFile:
        def __init__(self, file):
            self.file, self.seek = file, file.seek

        def write(self, record):
            self.file.write(record[: len(record) // 2])
            os.kill(os.getpid(), signal.SIGKILL)

    def record_episodes():
        LogFile(path, "a").add_episode(EPISODE)
        with appending.open_locked(path) as file:
            appending.append_record(path, TearingFile(file), path.read_bytes()[100:])

    os.waitpid(start_child(record_episodes), 0)
    return {"is torn": path.read_text().count("\n") > 301}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*map(Path, sys.argv[2:]))))  # noqa: T201
