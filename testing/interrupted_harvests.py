"""Interrupts harvests at seeded times: `python -m testing.interrupted_harvests MODEL DIR '{"SIGKILL": 100}'`.

It is a separate program because it forks, which is safe only in a process that has never run threads in torch. Each
harvest is forked from this warm process, so a kill costs a fraction of a second.
"""

import collections
import itertools
import json
import os
import random
import signal
import sys
import time
import traceback
from functools import partial
from pathlib import Path

import torch

import probestore as ps
from probestore.data import row_groups
from probestore.engine import Engine
from probestore.harvesting import partitioner
from probestore.store.integrity import verify_store
from probestore.store.storage import LocalStorage
from testing.store_helpers import assert_no_orphaned_files, generate_reviews, read_shards, snapshot_directory

ROWS = {"text": generate_reviews(40), "label": list(range(40))}
FILE_EVENTS = ("open", "os.mkdir", "os.link", "os.remove", "os.rmdir")


def run_harvests(engine, store_path):
    """Two commands of several row groups each, so that signals also interrupt an append and a column update."""
    ps.harvest(ROWS["text"][:25], engine, store_path, max_new_tokens=2)
    return ps.harvest(ROWS, engine, store_path, max_new_tokens=2)


def add_file_event_hook(store_path, callback):
    """Call `callback(n)` just before the n-th operation on a file of the store."""
    count = itertools.count()
    sys.addaudithook(
        lambda event, args: event in FILE_EVENTS and str(store_path) in str(args[0]) and callback(next(count))
    )


def start_child_process(child_main):
    if pid := os.fork():
        return pid
    try:
        child_main()
    except KeyboardInterrupt:
        os._exit(130)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def wait_for_exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def read_committed_files(store_path):
    files = snapshot_directory(store_path) if store_path.exists() else {}
    manifests = {
        key: json.loads(data)["attributes"] for key, data in files.items() if key.count("/") == 1 and "zarr" in key
    }
    paths = tuple(array["path"] for manifest in manifests.values() for array in manifest["arrays"].values())
    return {key: data for key, data in files.items() if key in manifests or key == "zarr.json" or key.startswith(paths)}


class InterruptionTrial:
    def __init__(self, model, directory):
        self.engine, self.directory = Engine(model, "float32", "cpu"), directory
        self.computed_parts, compute = [], self.engine.harvest
        self.engine.harvest = lambda *args: self.computed_parts.append(args[6]) or compute(*args)
        run_harvests(self.engine, directory / "warm-up")
        file_events, start = [], time.perf_counter()
        add_file_event_hook(directory / "undisturbed", file_events.append)
        self.reference_store = run_harvests(self.engine, directory / "undisturbed")
        self.harvest_seconds, self.file_event_count = time.perf_counter() - start, len(file_events)

    def interrupt_harvest(self, store_path, signal_number, rng):
        """Half are timed. The others precede a random file operation, which covers the short critical sections."""
        is_timed, progress_fraction = rng.random() < 0.5, rng.random()

        def child_main():
            if not is_timed:
                add_file_event_hook(
                    store_path,
                    lambda event: (
                        event == int(progress_fraction * self.file_event_count) and os.kill(os.getpid(), signal_number)
                    ),
                )
            run_harvests(self.engine, store_path)

        pid = start_child_process(child_main)
        if is_timed:
            time.sleep(0.005 + progress_fraction * self.harvest_seconds)
            os.kill(pid, signal_number)
        exit_code = wait_for_exit_code(pid)
        assert exit_code in (0, 130, -signal_number), exit_code
        return exit_code != 0

    def resume_and_verify(self, store_path, committed_files):
        committed_part_count = sum(key.startswith("part") and key.count("/") == 1 for key in committed_files)
        self.computed_parts.clear()
        store = run_harvests(self.engine, store_path)
        assert len(self.computed_parts) == store.get_summary()["parts"] - committed_part_count, (
            "a committed part was redone"
        )
        assert committed_files.items() <= snapshot_directory(store_path).items(), "a committed file changed"
        assert read_shards(store) == read_shards(self.reference_store)
        assert store.finished
        assert store.inputs.to_pydict() == ROWS
        assert verify_store(LocalStorage(store_path)) == []
        assert_no_orphaned_files(store)
        return committed_part_count


def run_trials(trial, fault, count):
    """`fault` is a signal's name, or "twice" for a second copy of the command."""
    interruption_count, part_count_histogram = 0, collections.Counter()
    while interruption_count < count:
        seed = part_count_histogram.total()
        rng, store_path, committed_files = random.Random(seed), trial.directory / f"{fault}-{seed}.zarr", {}
        if fault == "twice":
            pids = [start_child_process(partial(run_harvests, trial.engine, store_path)) for _ in range(2)]
            assert [wait_for_exit_code(pid) for pid in pids] == [0, 0]
            assert_no_orphaned_files(ps.open(store_path))
            committed_files, interruption_count = read_committed_files(store_path), interruption_count + 1
        else:
            for _ in range(min(rng.randint(1, 3), count - interruption_count)):
                interruption_count += trial.interrupt_harvest(store_path, signal.Signals[fault], rng)
                previous_files, committed_files = committed_files, read_committed_files(store_path)
                assert previous_files.items() <= committed_files.items(), "a committed file changed"
        part_count_histogram[trial.resume_and_verify(store_path, committed_files)] += 1
    return {
        "part_count": trial.reference_store.get_summary()["parts"],
        "committed_part_counts": sorted(part_count_histogram.elements()),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    partitioner.COMPUTED_TOKENS = 300
    row_groups.MAX_GROUP_ROWS = 11
    trial = InterruptionTrial(sys.argv[1], Path(sys.argv[2]))
    print(json.dumps({fault: run_trials(trial, fault, count) for fault, count in json.loads(sys.argv[3]).items()}))
