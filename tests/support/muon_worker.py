"""One rank of the tests of Muon on DTensors."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from trimat_cutlass.optim import Muon, _composed, orthogonalize

R, S = Replicate(), Shard


def spread(whole, mesh, placements):
    param = nn.Parameter(distribute_tensor(whole.detach().clone(), mesh, placements))
    param.grad = distribute_tensor(whole.grad.clone(), mesh, placements)
    return param


def check_shards_are_not_taken_alone(mesh):
    whole = nn.Parameter(torch.zeros(2, 2))
    whole.grad = torch.ones(2, 2)
    param = spread(whole, mesh, [S(0)])
    Muon([param], lr=1).step()
    for found in (-param.full_tensor(), orthogonalize(param.grad).full_tensor()):
        torch.testing.assert_close(found, torch.full((2, 2), 0.348), rtol=0, atol=0.005)


def check_placement(mesh, placements, shape, count, **group):
    wholes = [nn.Parameter(torch.randn(shape)) for _ in range(count)]
    for whole in wholes:
        whole.grad = torch.randn(shape)
    params = [spread(whole, mesh, placements) for whole in wholes]
    Muon([{"params": wholes, **group}], lr=1).step()
    with mock.patch.object(_composed, "iterate", wraps=_composed.iterate) as iterate:
        Muon([{"params": params, **group}], lr=1).step()
    elements = torch.tensor(sum(call.args[0].numel() for call in iterate.call_args_list))
    dist.all_reduce(elements)
    assert elements == count * wholes[0].numel(), f"not orthogonalised exactly once: {placements}"
    for param, whole in zip(params, wholes, strict=True):
        assert param.placements == tuple(placements)
        torch.testing.assert_close(param.full_tensor(), whole, rtol=0, atol=0.005)


def check_fsdp(mesh, tensor_mesh=None):
    whole = nn.Sequential(*(nn.Linear(*sizes, bias=False) for sizes in [(8, 22), (22, 8)] * 2))
    model = copy.deepcopy(whole)
    if tensor_mesh:
        parallelize_module(model, tensor_mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
        parallelize_module(model, tensor_mesh, {"2": ColwiseParallel(), "3": RowwiseParallel()})
    fully_shard(model, mesh=mesh)
    x, weights = torch.randn(2, 64, 8)
    for version in (whole, model):
        optimizer = Muon(version.parameters(), lr=0.05)
        for _ in range(2):
            optimizer.zero_grad()
            (version(x) * weights).sum().backward()
            optimizer.step()
    for param, wanted in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(param.full_tensor(), wanted, rtol=0, atol=0.002)
        found = orthogonalize(param.detach())
        assert found.placements == param.placements
        torch.testing.assert_close(found.full_tensor(), orthogonalize(param.full_tensor().detach()))


def check_partial_sums(mesh):
    parts = torch.randn(mesh.size(), 7, 18)
    found = orthogonalize(DTensor.from_local(parts[mesh.get_local_rank()], mesh, [Partial()]))
    torch.testing.assert_close(found.full_tensor(), orthogonalize(parts.sum(0)), rtol=0, atol=0.005)


def check_all(world):
    line = init_device_mesh("cpu", (world,))
    grid = init_device_mesh("cpu", (2, world // 2), mesh_dim_names=("data", "tensor"))
    check_shards_are_not_taken_alone(line)
    check_shards_are_not_taken_alone(grid["data"])
    for placements in ([S(0)], [S(1)], [R], [R, S(0)], [S(0), S(1)], [S(0), S(0)]):
        mesh = line if len(placements) == 1 else grid
        check_placement(mesh, placements, (7, 18), 5)
        check_placement(mesh, placements, (16, 8), 1, nesterov=False)
        check_placement(mesh, placements, (6, 5, 16), 2, matrices="stacked")
        check_placement(mesh, placements, (6, 3, 3, 3), 3, matrices="flattened")
    check_partial_sums(line)
    check_fsdp(line)
    check_fsdp(grid)
    check_fsdp(grid["data"], grid["tensor"])
