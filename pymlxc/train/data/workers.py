"""Maps a function over many items, on several cores once that pays."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, TypeVar

from pymlxc.common.containers import cpu_quota

Item = TypeVar("Item")
Result = TypeVar("Result")

_DONE_ALONE = 20
# One process reads the source, and it cannot keep more than these busy.
_MOST_WORKERS = 6
_inherited: list[Callable[[Any], Any]] = []


def ordered_map(
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result, None, None]:
    """`map(function, items)`. After the first few, items and results are pickled for workers."""
    items = iter(items)
    yield from map(function, islice(items, _DONE_ALONE))
    workers = _worker_count()
    following = list(islice(items, workers))
    if len(following) < max(workers, 2):
        yield from map(function, chain(following, items))
        return
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (function,))
    try:
        with warnings.catch_warnings(), _interrupts_held():
            # Python warns of forking beside threads. The workers never enter MLX, which has them.
            warnings.simplefilter("ignore", DeprecationWarning)
            pending: deque[Future[Result]] = deque(pool.submit(_call, each) for each in following)
        for item in items:
            pending.append(pool.submit(_call, item))
            if len(pending) > 6 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool:
        raise ChildProcessError(
            "a process that was tokenising the data was killed, perhaps for lack of memory"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Forks inherit this, so that Ctrl-C cannot reach one before it has begun to ignore it."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _worker_count() -> int:
    """A fork shares the tokenizer and needs no main guard, but is safe only on Linux."""
    if sys.platform == "linux" and not multiprocessing.current_process().daemon:
        return min(len(os.sched_getaffinity(0)), cpu_quota() or _MOST_WORKERS, _MOST_WORKERS)
    return 1


def _start_worker(function: Callable[[Any], Any]) -> None:
    gc.freeze()  # collecting the parent's arrays would call into MLX
    gc.set_threshold(100_000)  # an item's objects all live until it is done
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the pool ends us by it if another worker dies
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _inherited.append(function)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _call(item: Any) -> Any:
    return _inherited[0](item)
