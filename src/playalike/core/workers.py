"""A pool of local processes or Dask workers for independent tasks, with retry on worker crashes."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Future, wait
from functools import cache, partial
from types import TracebackType
from typing import Any, Self

import cloudpickle
import loky

from playalike.core import validation
from playalike.core.errors import InputError
from playalike.core.extras import import_extra
from playalike.core.parallel import count_cores, disable_thread_pool, limit_blas_threads

type ProgressCallback = Callable[[float], None]  # receives the completed fraction in [0, 1]

_MAX_SEEDS_PER_TASK = 100
_TIMEOUT_SECONDS = 15  # for connecting to a Dask scheduler
_load_shared: Callable[[], Any]  # set in each local worker; returns the shared object


class LostWorkerError(RuntimeError):
    """A task's worker crashed, and crashed again when the task was retried in isolation."""


class WorkerPool:
    """Runs `task(shared, item)` for many items, and sends `shared` to each worker only once.

    `workers` defaults to the core count, and `scheduler` is the address of a Dask scheduler. With
    `workers=1` and no `scheduler`, tasks run in the calling process.
    """

    def __init__(self, shared: Any, workers: int | None, scheduler: str | None) -> None:
        self._shared, self._scheduler = shared, scheduler
        self.worker_count = (
            count_cores() if workers is None else validation.validate_integer("workers", workers, 1)
        )
        self._crash_errors: tuple[type[BaseException], ...] = (BrokenExecutor,)
        self._executor: Any = None
        self._client: Any = None

    def __enter__(self) -> Self:
        if self._scheduler is not None:
            self._connect_to_scheduler(self._scheduler)
        return self

    def __exit__(self, error_type: object, error: object, traceback: TracebackType | None) -> None:
        if self._client:
            self._client.close()
        elif self._executor:
            self._executor.shutdown(kill_workers=error is not None)

    def map_unordered[Item, Result](
        self, task: Callable[[Any, Item], Result], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Result | LostWorkerError]]:
        """Yield (item, result) in order of completion. Exceptions from `task` propagate.

        The result is a `LostWorkerError` if the item's worker crashes twice.
        """
        if self.worker_count == 1 and not self._client:
            yield from ((item, task(self._shared, item)) for item in items)
            return
        queue, retry_items = deque(items), []
        running: dict[Future[Result], Item] = {}
        while queue or running:
            while queue and len(running) < self.worker_count:
                running[self._submit_task(task, queue[0])] = queue[0]
                queue.popleft()
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                item = running.pop(future)
                if self._has_crashed(future):
                    retry_items.append(item)
                else:
                    yield item, future.result()
        # One crash can fail all concurrent tasks, so each is retried in isolation.
        for item in retry_items:
            future = self._submit_task(task, item)
            if self._has_crashed(future):
                yield item, LostWorkerError("Its worker crashed twice, possibly out of memory.")
            else:
                yield item, future.result()

    def map_seed_ranges[Result](
        self,
        task: Callable[[Any, range], Result],
        seeds: range,
        report_progress: ProgressCallback = lambda fraction: None,
    ) -> list[Result]:
        """Run `task` on consecutive chunks of `seeds`, and return the results in seed order."""
        chunk_size = min(_MAX_SEEDS_PER_TASK, -(-len(seeds) // (2 * self.worker_count)))
        chunks, results = (
            [seeds[start : start + chunk_size] for start in range(0, len(seeds), chunk_size)],
            {},
        )
        for chunk, result in self.map_unordered(task, chunks):
            if isinstance(result, LostWorkerError):
                raise InputError(
                    f"The game fails on the chunk of seeds from {chunk.start}. {result}"
                )
            results[chunk] = result
            report_progress(len(results) / len(chunks))
        return [results[chunk] for chunk in chunks]

    def _has_crashed(self, future: Future[Any]) -> bool:
        """Wait for `future`, and return whether its worker crashed."""
        if future.cancelled() or isinstance(future.exception(), CancelledError):
            raise self._build_disconnection_error()
        return isinstance(future.exception(), self._crash_errors)

    def _build_disconnection_error(self) -> InputError:
        return InputError(
            f"The Dask scheduler at {self._scheduler} stopped, or canceled the job. Restart it, "
            "and rerun the command."
        )

    def _submit_task[Result](
        self, task: Callable[[Any, Any], Result], item: object
    ) -> Future[Result]:
        if self._client:
            if self._client.status != "running":
                raise self._build_disconnection_error()
            return self._executor.submit(_run_task, task, self._shared, item)
        for _ in range(2):
            if self._executor is None:
                initargs = (_serialize_shared(self._shared),)
                self._executor = loky.ProcessPoolExecutor(
                    self.worker_count, initializer=_initialize_worker, initargs=initargs
                )
            try:
                return self._executor.submit(_run_local_task, task, item)
            except BrokenExecutor:
                self._executor = None
        raise LostWorkerError("No worker process could be started.")

    def _connect_to_scheduler(self, address: str) -> None:
        distributed = import_extra("distributed", "cluster")
        try:
            self._client = distributed.Client(
                address, timeout=_TIMEOUT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot connect to a Dask scheduler at {address} ({error}). Start one, or omit "
                "the scheduler argument."
            ) from None
        self._executor, self._crash_errors = (
            self._client.get_executor(pure=False),
            (distributed.KilledWorker,),
        )
        self.worker_count = max(self.worker_count, sum(self._client.nthreads().values()))
        with warnings.catch_warnings():
            # Scattered data is lost when its workers crash, but Dask can recompute a task's result.
            warnings.filterwarnings("ignore", "Sending large graph")
            self._shared = self._client.submit(_deserialize_shared, _serialize_shared(self._shared))


def _serialize_shared(shared: object) -> bytes:
    try:
        return cloudpickle.dumps(shared)
    except Exception as error:  # Unpicklable types raise many different exceptions.
        raise InputError(
            f"The job cannot be sent to a worker: {error}. Set workers to 1."
        ) from None


def _deserialize_shared(payload: bytes) -> Any:
    try:
        return cloudpickle.loads(payload)
    except Exception as error:
        raise InputError(
            f"A worker cannot load the job: {type(error).__name__}: {error}. Install the game's "
            "modules where the workers run, or set workers to 1."
        ) from None


def _initialize_worker(payload: bytes) -> None:
    """Store `payload` for lazy unpickling: an error here would only appear as a worker crash."""
    global _load_shared
    _load_shared = cache(partial(_deserialize_shared, payload))


def _run_local_task[Result](task: Callable[[Any, Any], Result], item: object) -> Result:
    return _run_task(task, _load_shared(), item)


def _run_task[Result](task: Callable[[Any, Any], Result], shared: object, item: object) -> Result:
    with disable_thread_pool(), limit_blas_threads():
        return task(shared, item)
