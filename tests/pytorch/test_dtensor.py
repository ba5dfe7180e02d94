"""DTensor arguments, with real processes that talk over gloo on loopback."""

import datetime
import importlib
import multiprocessing

import pytest
import torch
import torch.distributed as dist

from tests.support.exhaustive import only_exhaustive

WORLD = 4
WORKERS = ["tests.support.dtensor_worker", "tests.support.muon_worker"]


def run_rank(rank, worker, store):
    options = {"rank": rank, "world_size": WORLD, "timeout": datetime.timedelta(minutes=10)}
    dist.init_process_group("gloo", store=dist.FileStore(store, WORLD), **options)
    torch.manual_seed(0)
    importlib.import_module(worker).check_all(WORLD)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("worker", [WORKERS[0], only_exhaustive(WORKERS[1])])
def test_sharded_results_and_gradients(worker, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # One process imports for all the ranks.
    multiprocessing.set_forkserver_preload([*WORKERS, "torch._dynamo"])
    arguments = worker, str(tmp_path / "store")
    torch.multiprocessing.start_processes(run_rank, arguments, WORLD, start_method="forkserver")
