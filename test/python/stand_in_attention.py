"""torch's flash and memory-efficient attention for the stand-in, on host tensors.

They follow the real operators in their results' layouts, in their statistics, and in how backward
learns forward's random state. They refuse operands that the real kernels would misread.
"""

import torch

_aten = torch.ops.aten


def _check(*operands):
    for x in operands:
        strides = [s for s, size in zip(x.stride()[:3], x.shape, strict=False) if size > 1]
        assert x.stride(3) == 1 or x.shape[3] == 1
        assert all(n % 16 == 0 for n in [x.data_ptr(), *(s * x.itemsize for s in strides)])


def _draw(ratio):
    generator = torch.cuda.default_generators[0]
    state = [generator.initial_seed(), generator.get_offset()]
    generator.set_offset(state[1] + (4 if ratio else 0))
    return torch.tensor(state, dtype=torch.uint64, device="cpu").view(torch.int64)


def _scores(q, k, bias, is_causal, scale):
    scale = q.shape[3] ** -0.5 if scale is None else scale
    scores = q.float() @ _shared(k, q).mT * scale + (0 if bias is None else bias.float())
    visible = torch.ones(scores.shape[2:], dtype=torch.bool, device="cpu")
    return scores.where(visible.tril() if is_causal else visible, -torch.inf), scale


def _shared(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1)


def _kept(shape, ratio, state):
    """The state's last number names the kernel, since each draws another mask from a seed."""
    generator = torch.Generator().manual_seed(hash(tuple(map(int, state))) % 2**63)
    return (torch.rand(shape, generator=generator, device="cpu") >= ratio) / (1 - ratio)


def _heads_inside(x, like):
    return x.to(like.dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _forward(q, k, v, bias, ratio, is_causal, scale, state):
    _check(q, k, v, *([] if bias is None else [bias]))
    scores, _ = _scores(q, k, bias, is_causal, scale)
    logarithms = scores.logsumexp(3).nan_to_num(torch.nan, torch.inf, 0)
    weights = (scores - logarithms[..., None]).exp()
    return (weights * _kept(scores.shape, ratio, state)) @ _shared(v, q), logarithms


def _backward(dy, q, k, v, bias, y, logarithms, ratio, is_causal, scale, state):
    _check(dy, q, k, v, y)
    scores, scale = _scores(q, k, bias, is_causal, scale)
    weights = (scores - logarithms[..., : q.shape[2], None]).exp()
    kept, dy = _kept(scores.shape, ratio, state), dy.float()
    slopes = dy @ _shared(v, q).mT * kept - (dy * y.float()).sum(3, keepdim=True)
    d_scores = weights * slopes
    shared = d_scores.mT @ q.float() * scale, (weights * kept).mT @ dy
    dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in shared)
    return d_scores @ _shared(k, q) * scale, dk, dv, d_scores


def _flash(q, k, v, ratio=0.0, is_causal=False, _=False, *, scale=None):
    assert q.itemsize == 2
    assert not is_causal or q.shape[2] == k.shape[2]
    state = _draw(ratio)
    y, logarithms = _forward(q, k, v, None, ratio, is_causal, scale, [*state, 0])
    unused = torch.empty((), dtype=torch.uint64, device="cpu")
    sizes = None, None, q.shape[2], k.shape[2]
    y = torch.empty_like(q).copy_(y)
    return y, logarithms, *sizes, state.view(torch.uint64), unused, q.new_empty(0)


def _flash_backward(dy, q, k, v, y, logarithms, *rest, scale=None):
    ratio, is_causal, state = rest[4], rest[5], rest[6].view(torch.int64)
    gradients = _backward(dy, q, k, v, None, y, logarithms, ratio, is_causal, scale, [*state, 0])
    return tuple(torch.empty_like(x).copy_(g) for x, g in zip((q, k, v), gradients, strict=False))


def _efficient(q, k, v, bias, _, ratio=0.0, is_causal=False, *, scale=None):
    assert q.shape[1] == k.shape[1]
    assert bias is None or (bias.dtype, bias.shape) == (q.dtype, (*q.shape[:3], k.shape[2]))
    state = list(_draw(ratio))
    y, logarithms = _forward(q, k, v, bias, ratio, is_causal, scale, [*state, 1])
    for number in state:
        number.stays_on_host = True
    return _heads_inside(y, q), torch.nn.functional.pad(logarithms, (0, -q.shape[2] % 32)), *state


def _efficient_backward(dy, q, k, v, bias, y, logarithms, *rest, scale=None):
    seed, offset, ratio, wanted, *is_causal = rest
    assert logarithms.shape[2] % 32 == 0
    state = seed, offset, 1
    *gradients, d_bias = _backward(
        dy, q, k, v, bias, y, logarithms, ratio, any(is_causal), scale, state
    )
    return *(_heads_inside(g, q) for g in gradients), d_bias.to(q.dtype) if wanted[3] else None


KERNELS = {
    _aten._scaled_dot_product_flash_attention.default: _flash,
    _aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    _aten._scaled_dot_product_efficient_attention.default: _efficient,
    _aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
}
