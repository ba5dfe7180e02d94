"""Four processes that talk over gloo on loopback. They start once, and run one function after another."""

import datetime
import multiprocessing.connection
import os
import traceback

import pytest
import torch
import torch.distributed as dist

WORLD = 4
PRELOADED = [
    __name__,
    "torch._dynamo",
    "trimat_cutlass._distributed.dtensors",
    "tests.distributed.test_bounds",
]
PATIENCE = datetime.timedelta(minutes=5)  # after which a rank that waits for another raises


def _serve(rank, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", store=dist.FileStore(store, WORLD), rank=rank, world_size=WORLD, timeout=PATIENCE
    )
    for function, arguments in iter(pipe.recv, None):
        torch.manual_seed(0)
        try:
            function(*arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"On rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


class RankPool:
    def __init__(self, folders):
        self.folders, self.processes, self.pipes = folders, [], []

    def _start(self):
        context, store = (
            multiprocessing.get_context("forkserver"),
            str(self.folders.mktemp("ranks") / "store"),
        )
        # One process imports for all the ranks.
        context.set_forkserver_preload(PRELOADED)
        for rank in range(WORLD):
            near, far = context.Pipe()
            self.pipes.append(near)
            self.processes.append(context.Process(target=_serve, args=(rank, store, far), daemon=True))
            self.processes[-1].start()
            far.close()

    def __call__(self, function, *arguments):
        """Runs it on every rank. After a failure the others may wait for ever, so all are replaced."""
        if not self.processes:
            self._start()
        try:
            for pipe in self.pipes:
                pipe.send((function, arguments))
            waiting = set(self.pipes)
            while waiting:
                for pipe in multiprocessing.connection.wait(waiting):
                    waiting.remove(pipe)
                    if failure := pipe.recv():
                        pytest.fail(failure, pytrace=False)
        except BaseException:
            self.close()
            raise

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory):
    pool = RankPool(tmp_path_factory)
    yield pool
    pool.close()
