"""Runs a client and an engine on separate threads. An engine that uses MLX needs the main one."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor


def while_serving(async_engine, client_work):
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(client_work)
        result.add_done_callback(lambda _: async_engine.wake())
        while not result.done():
            async_engine.work()
        return result.result()


@contextlib.contextmanager
def running(async_engine):
    """Runs an engine that uses no MLX on a background thread."""
    done = threading.Event()

    def work():
        while not done.is_set():
            async_engine.work()

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        done.set()
        async_engine.wake()
        thread.join()
