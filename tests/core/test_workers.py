"""Worker, cluster and installation failures are recovered from or reported with their cause."""

import ctypes
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType

import pytest

import playalike
from playalike import InputError
from playalike.cli.user_functions import import_function
from playalike.core.workers import LostWorkerError, WorkerPool


@pytest.mark.parametrize("uses_cluster", [False, True])
def test_worker_crash_does_not_lose_other_results(uses_cluster, request, tmp_path):
    address = request.getfixturevalue("scheduler") if uses_cluster else None

    def run_task(marker_directory, item):
        """Crash the worker once for item 1, and on every attempt for item 4."""
        marker = marker_directory / str(item)
        if item == 4 or (item == 1 and not marker.exists()):
            marker.touch()
            os._exit(1)
        return item * 10

    with WorkerPool(tmp_path, 2, address) as pool:
        results = dict(pool.map_unordered(run_task, range(4 if uses_cluster else 6)))
    if not uses_cluster:
        assert isinstance(results.pop(4), LostWorkerError)
    assert results == {item: item * 10 for item in results}
    assert len(results) == (4 if uses_cluster else 5)


def test_worker_pool_rejects_unpicklable_job():
    with (
        pytest.raises(InputError, match=r"cannot be sent to a worker.*pointers"),
        WorkerPool(ctypes.pointer(ctypes.c_int()), 2, None) as pool,
    ):
        list(pool.map_unordered(max, [1]))


@pytest.mark.parametrize("uses_cluster", [False, True])
def test_worker_pool_reports_module_missing_on_workers(uses_cluster, request, monkeypatch):
    monkeypatch.setitem(sys.modules, "local_game", module := ModuleType("local_game"))
    address = request.getfixturevalue("scheduler") if uses_cluster else None
    with (
        pytest.raises(InputError, match=r"cannot load the job.*local_game"),
        WorkerPool(module, 2, address) as pool,
    ):
        list(pool.map_unordered(max, [1]))


def test_imported_function_runs_on_cluster_without_its_file(scheduler, tmp_path):
    (path := tmp_path / "nested_game.py").write_text(
        "import math\ndef make():\n    class Game:\n        size = math.isqrt(16)\n    return "
        "Game.size"
    )
    user_function = import_function(f"{path}:make")
    path.unlink()
    with WorkerPool(user_function, 1, scheduler) as pool:
        assert list(pool.map_unordered(lambda shared, item: shared() + item, [1])) == [(1, 5)]


@pytest.mark.parametrize(
    ("source", "message"),
    [("def make(:", "SyntaxError.*line 1"), ("\n1 / 0", "ZeroDivisionError.*line 2")],
)
def test_import_function_reports_error_type_and_line(source, message, tmp_path):
    (tmp_path / "broken_game.py").write_text(source)
    with pytest.raises(InputError, match=message):
        import_function(f"{tmp_path}/broken_game.py:make")


def test_worker_pool_reports_stopped_scheduler(monkeypatch):
    from distributed import LocalCluster

    def yield_results(pool, cluster):
        for result in pool.map_unordered(lambda _, seconds: time.sleep(seconds), [0, 2, 2]):
            cluster.close()
            yield result

    monkeypatch.setattr("playalike.core.workers._TIMEOUT_SECONDS", 2)
    with (
        LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        pytest.raises(InputError, match=r"scheduler at .* stopped"),
        WorkerPool(None, 1, cluster.scheduler_address) as pool,
    ):
        list(yield_results(pool, cluster))


def test_kernels_run_without_writable_cache(tmp_path):
    package = shutil.copytree(
        Path(playalike.__file__).parent,
        tmp_path / "playalike",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    for init_path in list(package.rglob("__init__.py")):
        # A regular file with this name blocks the cache directory, even for root.
        init_path.with_name("__pycache__").touch()
    environment = {key: value for key, value in os.environ.items() if "CACHE" not in key} | {
        "HOME": os.devnull
    }
    program = "import playalike as p; print(p.log_likelihood([[1]], [[[1]]], [[[1]]], [0]).sum())"
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (result.stdout, result.stderr) == ("0.0\n", "")
