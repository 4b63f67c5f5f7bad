"""A client and an engine need a thread each, and one with MLX needs the main one."""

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
def pumping(async_engine):
    """For an engine with no tensors."""
    done = threading.Event()

    def pump():
        while not done.is_set():
            async_engine.work()

    thread = threading.Thread(target=pump)
    thread.start()
    try:
        yield
    finally:
        done.set()
        async_engine.wake()
        thread.join()
