"""Trainers that end badly. The arguments are a function's name, the daemon's address, a task as JSON, and how."""

import asyncio
import json
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from rolloutd.clients import AsyncClient, Client, Model

TOY = Model("toy")


def stream_from_a_queue(address, task, how):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs inherit it ignored.
    starved = threading.Event()

    def tasks():
        yield task
        starved.set()
        yield queue.Queue().get()

    def train(client):
        for _ in client.stream(tasks(), n=1, model=TOY):
            starved.wait()
            print("starved", flush=True)
            if how.startswith("break"):
                break
            if how == "raise":
                raise RuntimeError("the loss is not finite")

    if how == "break, never closing":
        train(Client(address))
    else:
        with Client(address) as client:
            train(client)


def _fork(how):
    if how == "multiprocessing":
        multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000]).start()
    elif how == "brief":
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
    elif not os.fork():
        time.sleep(1000)
        os._exit(0)
    print("forked", flush=True)


def fork(address, task, how):
    """Starts a rollout, and forks when a line comes."""
    with Client(address) as client, ThreadPoolExecutor() as threads:
        work = threads.submit(client.run_rollout, task, model=TOY)
        input()
        _fork(how)
        print(work.result().reward, flush=True)


def fork_in_asyncio(address, task, how):
    async def train():
        async with AsyncClient(address) as client:
            work = asyncio.create_task(client.run_rollout(task, model=TOY))
            await asyncio.to_thread(input)
            _fork(how)
            print((await work).reward, flush=True)

    asyncio.run(train())


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2], json.loads(sys.argv[3]), sys.argv[4])
