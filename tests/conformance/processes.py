"""Child processes that may die."""

import multiprocessing
import threading
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor


class Processes(threading.local):
    """One process for each thread, so that a crash is laid at the door of one entry."""

    pool = None

    def call(self, function, *args):
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self.pool.submit(function, *args).result()
        except BrokenExecutor:
            self.pool = None
            raise
