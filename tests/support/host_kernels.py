"""What each kernel must do with the bytes that it is launched with, in plain PyTorch on the CPU."""

import ctypes
import functools
import math
import re

import torch

from tests.support.attention_ops import is_kept, masked_softmax, same_document, seen_product
from tests.support.fake_driver import FakeMap
from tests.support.host_threads import run_threads
from tests.support.product_harness import sum_of_terms
from trimat_cutlass._attention.kernels import backward, decode, documents, group_parts, operands, tensor_cores
from trimat_cutlass._attention.kernels import plain as plain_attention
from trimat_cutlass._attention.kernels.arguments import AttentionArguments
from trimat_cutlass._plan import pack
from trimat_cutlass._plan.kernel import CUDA_TYPES
from trimat_cutlass._products.kernels import plain as plain_products
from trimat_cutlass._products.kernels import simt, split_k
from trimat_cutlass._products.kernels.arguments import EngineArguments, ProductArguments
from trimat_cutlass._products.kernels.symmetric import SymmetricArguments
from trimat_cutlass._products.problem import Structure

NAN, INF = math.nan, math.inf
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CONSTANTS = {name: dtype for dtype, name in CUDA_TYPES.items()} | {"true": True, "false": False}


@functools.cache
def config_of(program):
    members = re.findall(r"(\w+) = ([^;]+);", program.text.partition("struct Config {")[2].partition("};")[0])
    return {name: int(value) if value.isdigit() else _CONSTANTS.get(value) for name, value in members}


def at(address, dtype, sizes, strides):
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype)
    count = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(sizes, strides)


def _strided(address, dtype, batch, rows, cols, strides):
    return address and at(address, dtype, (*batch, rows, cols), (*strides.batch, strides.row, strides.col))


def _matrices(p, name, dtype, rows, cols, summed=1):
    address = getattr(p, name)
    if not address:  # which an empty tensor has too
        return None if rows and cols else torch.empty(*p.batch, rows, cols, dtype=dtype)
    batch = (*p.batch[:2], p.batch[2] * summed)
    x = _strided(address, dtype, batch, rows, cols, getattr(p, f"{name}_strides"))
    return x.conj() if dtype.is_complex and p.conjugates >> "abcd".index(name) & 1 else x


def _mapped(seen, index, dtype):
    x = seen.parameter(index, FakeMap)
    strides = [stride // dtype.itemsize for stride in x.byte_strides]
    return at(x.address, dtype, x.sizes[::-1], (*strides[::-1], 1))


def _raw(p, name, dtype):
    x = getattr(p, f"{name}_layout")
    sizes, strides = (*x.sizes[: x.rank], x.rows, x.cols), (*x.strides[: x.rank], x.row_stride, x.col_stride)
    return at(getattr(p, name), dtype, sizes, strides) if getattr(p, name) or x.rows or x.cols else None


def _offsets(x):
    return torch.arange(x.shape[-1]) - torch.arange(x.shape[-2])[:, None]


def _pack(seen, config):
    args = seen.parameter(0, pack._Arguments)
    dtype = {2: torch.int16, 4: torch.int32, 8: torch.int64}[config["kBytes"]]
    assert seen.config.gridDimX == sum(copy.tiles for copy in args.copies)
    for source, target, copy in zip(getattr(args, "from"), args.to, args.copies, strict=True):
        if copy.tiles:
            shape = copy.batch, copy.rows, copy.cols
            x, y = (
                _strided(source, dtype, *shape, getattr(copy, "from")),
                _strided(target, dtype, *shape, copy.to),
            )
            # The kernel copies whole tiles. Only what lies in the band may be relied on.
            y.copy_(torch.where((copy.low <= _offsets(x)) & (_offsets(x) <= copy.high), x, y))


def _multiply(p, a, b, c, d, *, inside_a, inside_d, mirrors, inside_b=None, left=True, first_k=0):
    wide = torch.promote_types(a.dtype, torch.float64)
    c = None if c is None else c.clone()
    # A real kernel writes some tiles before it reads others, so an aliased operand must show.
    d.masked_fill_(torch.tensor(True) if inside_d is None or mirrors else inside_d, NAN)
    a, b = a.to(wide), b.to(wide)
    if inside_a is not None:
        a = a.masked_fill(~inside_a, 0).masked_fill((_offsets(a) == -first_k) & bool(p.unit), 1)
    whole = torch.tensor(True)
    masks = whole if inside_a is None else inside_a, whole if inside_b is None else inside_b
    sums = sum_of_terms(a, b, *masks) if left else sum_of_terms(b, a, *masks[::-1])
    if p.summed > 1:  # tensor maps have size 1 where they broadcast
        sums = sums.expand(*sums.shape[:-3], p.summed, -1, -1).sum(-3, keepdim=sums.dim() == d.dim())
    _finish(p, sums, c, d, inside_d, mirrors)


def _finish(p, sums, c, d, inside, mirrors):
    alpha, beta = p.alpha, p.beta
    if sums.is_complex():
        alpha, beta = complex(alpha, p.alpha_imag), complex(beta, p.beta_imag)
    is_hermitian = p.hermitian if hasattr(p, "hermitian") else p.conjugates & 16

    def part(x):
        return x.where(_offsets(d) != 0, x.real) if is_hermitian else x

    value = part(alpha * part(sums) + (0 if c is None else beta * part(c.to(sums.dtype)))).to(d.dtype)
    image = value.mH if is_hermitian else value.mT
    d.copy_(
        value
        if inside is None
        else torch.where(inside, value, image if mirrors else p.fill if p.fills else d)
    )


def _product(seen, config, p=None, first_k=0, **mapped):
    p = p or seen.parameter(0, ProductArguments)
    In, Out = config.get("In", torch.float32), config.get("Out", torch.float32)
    x = {
        "a": _matrices(p, "a", In, p.m, p.k, p.summed),
        "b": _matrices(p, "b", In, p.k, p.n, p.summed),
        "c": _matrices(p, "c", Out if p.c_has_result_type else In, p.m, p.n),
        "d": _matrices(p, "d", Out, p.m, p.n),
    } | mapped

    def inside(x, left=0):
        return (p.low <= _offsets(x) + left) & (_offsets(x) + left <= p.high)

    inside_b = None
    if config.get("kTriangularB"):
        below = first_k - _offsets(x["b"])
        inside_b = (p.b_band[0] <= below) & (below <= p.b_band[1])
        x["b"] = x["b"].masked_fill((below == 0) & bool(p.unit and p.structure == Structure.DENSE), 1)
    inside_a = inside(x["a"], first_k) if p.structure == Structure.OPERAND else None
    inside_d = inside(x["d"]) if p.structure >= Structure.RESULT else None
    _multiply(
        p,
        *x.values(),
        first_k=first_k,
        inside_a=inside_a,
        inside_b=inside_b,
        inside_d=inside_d,
        mirrors=p.structure >= Structure.SYMMETRIC,
    )


def _engine(seen, config, workspace):
    args, mapped = seen.parameter(0, EngineArguments), {}
    stores_sums = args.schedule.splits > 1 and not config.get("kSplitsInCluster")
    if parts := (args.schedule.jobs - args.schedule.whole_tiles) * stores_sums:
        size = (
            parts
            * (config.get("kSide", 0) ** 2 or config["kTileM"] * config["kTileN"])
            * max(config["In"].itemsize, 4)
        )
        start = args.partial_sums - workspace.data_ptr()
        assert 0 <= start <= start + size <= workspace.numel(), "the partial sums outgrow the workspace"
        workspace[start : start + size] = 0xFF
    if "sm90" in seen.program.entry:
        a, b = (_mapped(seen, index, config["In"]) for index in (1, 2))
        mapped = {"a": a if config["kAKMajor"] else a.mT, "b": b.mT if config["kBKMajor"] else b}
        if re.search("sm90_engine|sm90_short_k", seen.program.text) and args.output.vectors:
            lines = _mapped(seen, 3, config["Out"])
            mapped["d"] = lines.mT if args.output.transposed else lines
    _product(seen, config, args.product, **mapped)


def _in_splits(seen, config):
    args, size = seen.parameter(0, split_k.SplitArguments), config["In"].itemsize
    for part in range(args.splits):
        p, first = ProductArguments.from_buffer_copy(args.product), part * args.split_length
        if part:
            p.a, p.b = p.a + first * p.a_strides.col * size, p.b + first * p.b_strides.row * size
            p.d += part * args.split_stride * config["Out"].itemsize
        p.k = min(args.split_length, p.k - first)
        if seen.program.entry == "trimat_simt":  # whose b always has a band
            p.b_band = seen.parameter(0, simt._Arguments).b.band
            config = config | {"kTriangularB": True}
        _product(seen, config, p, first_k=first)


def _split_k_reduce(seen, config):
    if config["kTileM"]:  # the engine's stand-in has stored the whole result
        return
    args, Out = seen.parameter(0, EngineArguments), config["Out"]
    p, dtype = args.product, torch.promote_types(config["In"], torch.float32)
    sizes = (args.schedule.splits, *p.batch, p.m, p.n)
    total = at(args.partial_sums, dtype, (math.prod(sizes),), (1,)).view(sizes)
    total = total.to(torch.promote_types(dtype, torch.float64)).sum(0)
    c = _matrices(p, "c", Out if p.c_has_result_type else config["In"], p.m, p.n)
    inside = (
        (p.low <= _offsets(total)) & (_offsets(total) <= p.high) if p.structure >= Structure.RESULT else None
    )
    _finish(p, total, c, _matrices(p, "d", Out, p.m, p.n), inside, p.structure >= Structure.SYMMETRIC)


def _product_reference(seen, config):
    p, In, Out = seen.parameter(0, plain_products._ReferenceArguments), config["In"], config["Out"]
    a, b, d = _raw(p, "a", In), _raw(p, "b", In), _raw(p, "d", Out)
    c = _raw(p, "c", Out if p.c_has_result_type else In)
    a, b, c = (
        x.conj() if flag else x for x, flag in zip((a, b, c), (p.conj_a, p.conj_b, p.conj_c), strict=True)
    )

    def inside(x, counts):
        return (_offsets(x) >= p.diagonal if p.upper else _offsets(x) <= p.diagonal) if counts else None

    inside_b = (_offsets(b) >= 0 if p.b_upper else _offsets(b) <= 0) if p.triangular_b else None
    masks = {"inside_a": inside(a, p.triangular_a), "inside_d": inside(d, p.triangular_d)}
    _multiply(p, a, b, c, d, **masks, inside_b=inside_b, mirrors=p.mirrors, left=p.left)


def _prepare(seen, config):
    args, pieces = seen.parameter(0, operands.PrepareArguments), config["kPieces"]
    dtype, threads = torch.bfloat16 if pieces > 1 else config["In"], 0
    for source, copy, p in zip(filter(None, args.sources), args.targets, args.operands, strict=False):
        rest = _strided(source, config["In"], p.batch, p.rows, p.cols, p.strides).reshape(-1, p.cols)
        assert (p.first_thread, p.end_thread) == (threads, threads := threads + len(rest) * p.width // 8)
        target = at(copy, dtype, (len(rest), pieces, p.width), (pieces * p.width, p.width, 1)).zero_()
        for piece in range(pieces):
            target[:, piece, : p.cols] = rest
            rest = rest - target[:, piece, : p.cols]
    assert seen.config.gridDimX * seen.config.blockDimX >= threads


def _documents(seen, config):
    p, dtype = seen.parameter(0, documents.DocumentsArguments), _INTEGERS[config["kBytes"]]
    same = same_document(_strided(p.ids, dtype, p.batch, 1, p.length, p.strides)).flatten(0, -2).int()
    begins = same.argmax(-1)
    at(p.ranges, torch.int32, (len(same), 2), (2, 1)).copy_(torch.stack([begins, begins + same.sum(-1)], -1))


class _Weights:
    """Probabilities in float64, from a launch's numbers and its tensors by slot. `documents` are any ids."""

    def __init__(self, p, products, is_capped, key_mask, documents, sinks, seeds, one_position=False):
        keys, offsets = products.shape[-1], _offsets(products)
        in_window = (offsets[:1] if one_position else offsets) > p.diagonal - p.window
        self.visible = (
            (offsets <= p.diagonal) & in_window & (True if key_mask is None else key_mask[..., :keys])
        )
        if documents is not None:
            self.visible = self.visible & same_document(documents)[..., :keys]
        self.scores = (p.inner_scale * products).tanh() if is_capped else products
        self.probs, self.log_sums = masked_softmax(p.scale * self.scores, self.visible, sinks)
        self.factors = 1 if seeds is None else is_kept(seeds, keys, p.dropout_p).double() * p.kept_factor

    @classmethod
    def of_launch(cls, p, config, products):
        wide = torch.promote_types(config["In"], torch.float32)
        shapes = {
            "key_mask": (torch.bool, 1, p.keys),
            "documents": (torch.int64, 1, p.keys),
            "sinks": (config["In"] if p.narrow_sinks else wide, p.queries, 1),
            "seeds": (torch.int32, p.queries, 1),
        }
        others = [_matrices(p, name, *shape) if getattr(p, name) else None for name, shape in shapes.items()]
        options = config["kOptions"]
        needed = (p.documents or p.window < 2**62, None, p.sinks if "kKind" in config else None, p.seeds)
        assert all(x is None or bool(options >> bit & 1) == bool(x) for bit, x in enumerate(needed))
        return cls(p, products, options & 2, *others, p.one_position)

    def store(self, p, v, statistics, out):
        out.fill_(NAN)  # so that an aliased operand shows
        if statistics is not None:  # any score may stand for the top one
            top = (self.log_sums.nan_to_num(neginf=0) / p.scale if p.scale else 0 * self.probs.sum(-1)).to(
                statistics.dtype
            )
            statistics[..., 0], statistics[..., 1] = top, (self.log_sums - p.scale * top.double()).exp()
        if v is None:
            return out.copy_(self.probs)
        weights, visible = (x[..., : v.shape[-2]] for x in (self.probs * self.factors, self.visible))
        result = seen_product(weights, visible, v.double())
        return out.copy_(result.masked_fill(self.log_sums.isneginf()[..., None], 0))


def _products(q, k):
    return q.double() if k is None else q.double() @ k.double().mT


def _attention_operand(seen, config, p, name, index, rows, cols, prepared=True):
    """`index` is that of its tensor map."""
    own, pieces = _matrices(p, name, config["In"], rows, cols), config.get("kPieces")
    if not (pieces and prepared):
        return own
    width, dtype = config.get("kWidth", -(-cols // 64) * 64), torch.bfloat16 if pieces > 1 else config["In"]
    if "sm90" in seen.program.entry:
        x = _mapped(seen, index, dtype)
    else:
        a = seen.parameter(
            0, tensor_cores.PackedArguments if "kKind" in config else backward.BackwardArguments
        )
        i, size = ("q", "k", "v", "grad_out").index(name), pieces * width if pieces > 1 else cols
        x = _strided(a.packed[i], dtype, p.batch, rows, size, a.packed_strides[i])
    x = x.double().unflatten(-1, (pieces, width)).sum(-2)[..., :cols] if pieces > 1 else x
    return torch.where(x.isfinite(), x, own)  # as when a result is computed again


def _attention(seen, config, p=None):
    if "kPieces" in config:
        p = seen.parameter(0, tensor_cores.PackedArguments).attention
    p, kind = p or seen.parameter(0, AttentionArguments), config["kKind"]
    operand = functools.partial(_attention_operand, seen, config, p)
    q = operand("q", 1, p.queries, p.head_size if kind else p.keys, config.get("kQueryStages", 1))
    k = operand("k", 2, p.keys, p.head_size) if kind else None
    v = operand("v", 3, min(p.keys, p.queries + p.diagonal), p.value_size) if kind == 2 else None
    statistics = _matrices(p, "statistics", torch.promote_types(config["Out"], torch.float32), p.queries, 2)
    out = _matrices(p, "out", config["Out"], p.queries, p.value_size if kind == 2 else p.keys)
    _Weights.of_launch(p, config, _products(q, k)).store(p, v, statistics, out)
    if not kind and p.statistics:  # the stored scores have the scale of attention
        top, total = statistics.unbind(-1)
        top.div_(p.inner_scale) if p.inner_scale else (total.mul_(top.exp()), top.zero_())


def _decode(seen, config):
    _attention(seen, config, seen.parameter(0, decode.DecodeArguments).attention)


def _attention_backward(seen, config):
    g = seen.parameter(0, backward.BackwardArguments)
    p, keys = g.forward, min(g.forward.keys, g.forward.queries + g.forward.diagonal)
    g.batch, operand = p.batch, functools.partial(_attention_operand, seen, config)
    q, grad = operand(p, "q", 1, p.queries, p.head_size), operand(g, "grad_out", 2, p.queries, p.value_size)
    k, v = operand(p, "k", 3, keys, p.head_size), operand(p, "v", 4, keys, p.value_size)
    q, k, v, grad = (x.double().expand(*p.batch, -1, -1) for x in (q, k, v, grad))
    weights = _Weights.of_launch(p, config, q @ k.mT)
    probs, visible = weights.probs, weights.visible
    q, grad = (torch.where((probs != 0).any(-1, keepdim=True), x, 0) for x in (q, grad))
    q, k = (x.nan_to_num(0, 0, 0) for x in (q, k))
    counts = visible & ~weights.log_sums.isneginf()[..., None]
    slopes = torch.where(counts, grad @ v.mT * weights.factors, 0)
    slopes = slopes - (probs * slopes).sum(-1, keepdim=True)
    if g.grad_statistics:
        sums, of_sums = (
            _matrices(x, name, torch.float32, p.queries, 2)[..., 1:]
            for x, name in ((p, "statistics"), (g, "grad_statistics"))
        )
        slopes += torch.where(sums == 0, 0, sums * of_sums)
    slopes *= p.scale * p.inner_scale * probs
    if config["kOptions"] & 2:
        slopes *= 1 - weights.scores.nan_to_num().square()
    slopes, of_v = torch.where(counts, slopes, 0), seen_product((probs * weights.factors).mT, counts.mT, grad)
    for name, total in (("q", slopes @ k), ("k", slopes.mT @ q), ("v", of_v)):
        if config[f"kGrad{name.upper()}"]:
            heads, rows = (1, p.queries) if name == "q" else (g.summed_heads, p.keys)
            total = total.unflatten(2, (-1, heads)).sum(3)
            place = getattr(g, f"grad_{name}"), config["Out"], total.shape[:3], rows, total.shape[-1]
            _strided(*place, getattr(g, f"grad_{name}_strides")).zero_()[..., : total.shape[-2], :] = total


def _group_parts(seen, config):
    p = seen.parameter(0, group_parts.GroupPartsArguments)
    for source, total, strides, cols in zip(p.parts, p.totals, p.strides, p.cols, strict=True):
        shape = (*p.batch, p.keys, cols)
        sums = at(source, torch.float32, (math.prod(shape),), (1,)).view(shape).sum(2, keepdim=True)
        _strided(total, config["In"], sums.shape[:3], p.keys, cols, strides).copy_(sums)


def _attention_reference(seen, config):
    p = seen.parameter(0, plain_attention._ReferenceArguments)
    q, k, v = (_raw(p, name, config["In"]) for name in "qkv")
    statistics = _raw(p, "statistics", torch.promote_types(config["Out"], torch.float32))
    sink_type = config["In"] if p.narrow_sinks else torch.promote_types(config["In"], torch.float32)
    types = {
        "key_mask": torch.bool,
        "documents": _INTEGERS.get(p.id_bytes),
        "sinks": sink_type,
        "seeds": torch.int32,
    }
    others = [_raw(p, name, dtype) for name, dtype in types.items()]
    _Weights(p, _products(q, k), p.is_capped, *others).store(p, v, statistics, _raw(p, "out", config["Out"]))


def _symmetric(seen, config):
    args = seen.parameter(0, SymmetricArguments)
    a, b, d = (_mapped(seen, index, config["In"]) for index in (1, 2, 3))
    d.fill_(NAN)  # so that an aliased operand shows
    a, b = (x.double() if config["kAKMajor"] else x.double().mT for x in (a, b))
    value = args.engine.product.alpha * (a @ b.mT + (args.addend * a if args.addend else 0))
    d.copy_(torch.where(_offsets(d) <= 0, value, value.mT) + args.diagonal * (_offsets(d) == 0))


@torch.no_grad()
def run_on_host(seen, workspace):
    config, name = config_of(seen.program), seen.program.entry.removeprefix("trimat_")
    if name in ("move", "as_real") or name.startswith("muon"):  # these need no stand-in
        return run_threads(seen)
    if re.fullmatch("attention_(backward_)?(weights|repair)|mend_panels", name):
        return run_threads(seen)
    if "fp16x3" in name:  # as if the guard had refused: the stand-in of the fallback stores the result
        return None
    if name in ("sm90", "sm80", "sm90_scores", "sm90_short_k", "sm80_small", "sm80_strided"):
        return _engine(seen, config, workspace)
    own = {
        "pack": _pack,
        "sm90_symmetric": _symmetric,
        "vector": _in_splits,
        "dots": _in_splits,
        "sm80_dots": _in_splits,
        "few_rows": _in_splits,
        "simt": _in_splits,
        "cutlass": _in_splits,
        "split_k_reduce": _split_k_reduce,
        "reference": _product_reference,
        "attention_documents": _documents,
        "attention_prepare": _prepare,
        "attention_decode": _decode,
        "attention_plain_decode": _decode,
        "attention_decode_merge": lambda *_: None,  # the stand-in of decode has stored the whole result
        "attention_backward_rows": lambda *_: None,
        "attention_backward_parts": _group_parts,
        "attention_backward_sm90": _attention_backward,
        "attention_backward_sm80": _attention_backward,
        "attention_reference": _attention_reference,
    }
    return own.get(name, _attention if "kKind" in config else _product)(seen, config)
