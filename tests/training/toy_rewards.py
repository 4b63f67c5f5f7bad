"""Rewards for tests whose runs are processes of their own."""

import time
from pathlib import Path


def low_ids(completion_ids, **columns):
    return [float(ids[0] < 72) for ids in completion_ids]


def paced(completion_ids, **columns):
    """Waits for as many seconds as the file `pace` in the working directory says."""
    time.sleep(float(Path("pace").read_text()) if Path("pace").exists() else 0)
    return low_ids(completion_ids)
