"""The lines that random modules are made of.

{v} is the new name. {a}, {b} and {c} are float tensors, {m} a mask, {i} and {j} integer tensors,
and {t} and {u} any tensors. {d} and {e} are axes, {s} a number, {k} a small count, and {n} and {p}
expressions in sizes. <<one|other>> is a choice.
"""

import torch
from torch.utils.checkpoint import checkpoint


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * -ctx.strength, None


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin(), x.sum(-1)

    @staticmethod
    def backward(ctx, first, second):
        return first * ctx.saved_tensors[0] + second.unsqueeze(-1)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


def heads(x):
    return x.unflatten(-1, (2, -1)).transpose(1, 2)


FUNCTIONS = {
    function.__name__: function for function in (Reverse, Pair, Doubled, heads, checkpoint)
}
FUNCTIONS["attend"] = torch.nn.functional.scaled_dot_product_attention

VIEWS = """
{v} = {t}.transpose({d}, {e})
{v} = {t}.<<flatten()|flatten(0, 1)|flatten(-2)|reshape(-1)|view(-1)|contiguous()|detach()|clone()>>
{v} = {t}.<<reshape|view>>(<<-1, x.shape[-1]|x.shape[0], -1|-1, 2|1, -1, 1>>)
{v} = {t}.<<unsqueeze|squeeze>>({d})
{v} = {t}.squeeze()
{v} = {t}[<<0|-1|1:|:-1|::2|None|:, 0|:, 1:|..., :{k}|..., -1|..., 1::2|:, :{n}|{n}:|:, {n}:{p}>>]
{v} = {t}.unsqueeze(0).expand({k}, *{t}.shape)
{v} = {t}.<<expand_as|view_as|reshape_as|type_as>>({u})
{v} = {t}.<<diagonal(0, {d}, {e})|unfold({d}, {k}, 1)|narrow({d}, 0, 1)|movedim({d}, {e})|mT>>
{v}a, {v}b = {t}.<<chunk|tensor_split>>(2, {d})
{v} = {t}.split({k}, {d})[<<0|-1>>]
{v} = {t}.unbind({d})[<<0|-1>>]
{v} = {a}.to(<<x.dtype|{a}.dtype|torch.float32|torch.float64>>)
{v} = F.dropout({a}, <<0.0|0.5, False>>)
"""
WRITES = """
{a}.<<add_|sub_|mul_|copy_>>({b})
{a}.<<add_|mul_|div_|fill_|clamp_min_>>({s})
{a}.<<relu_|tanh_|neg_|zero_|sigmoid_|abs_>>()
{a}[<<0|-1|1:|::2|:, 0|..., :{k}|:, :{n}>>] <<=|+=|*=>> {s}
{a}[<<0|-1|..., :{k}|:, 0>>].<<mul_({s})|add_(self.b)|tanh_()|copy_(self.g)>>
{a}[...] = {b}
{a}[{m}] <<=|+=|*=>> {s}
{a}.masked_fill_({m}<<|.unsqueeze(-1)>>, {s})
{a}.index_add_(-1, ids[0, :1], {a}[..., :1].sin())
{i}.<<add_|mul_|remainder_|clamp_max_>>({k})
{m}.logical_not_()
with torch.no_grad(): {a}.<<clamp_(-0.5, 0.5)|add_({s})>>
self.total.<<add_|lerp_>>({a}.detach().flatten(0, -2).mean(0).to(self.total)<<|, 0.5>>)
self.count += 1
{a}.<<reshape(-1)|contiguous()|flatten(0, 1)|mT|squeeze()|float()|view(-1)>>.<<mul_({s})|sin_()>>
{a}.<<diagonal(0, -1, -2)|chunk(2, {d})[-1]|expand({k}, *{a}.shape)[0]|detach()>>.add_({s})
{v} = torch.<<add|mul>>({a}.detach(), {b}.detach(), out={a}.new_empty(<<0|{a}.shape>>))
{v} = torch.<<tanh|neg>>({a}.detach() * 2, out={b}.detach().clone())
"""
ARITHMETIC = """
{v} = {t} <<+|-|*>> {u}
{v} = {a} <<+|-|*>> <<{b}|{b}|self.b|self.total|self.count|{s}|{n}|{b}.sum()|{m}.unsqueeze(-1)>>
{v} = {a} / (<<{b}.abs()|{b}.square()|abs({n})>> + 1)
{v} = {a} * <<({n} / {p})|abs({n}) ** -0.5|math.sqrt({n})|({n} // 0.7)|({n} % 1.5)|({n} > {p})>>
{v} = {a}.<<tanh|sin|sigmoid|relu|abs|exp|neg|erf|square|sign|floor|erfc|expm1|frac>>()
{v} = F.<<gelu|silu|softplus|elu|leaky_relu|hardtanh|logsigmoid|mish|hardswish|glu|softsign>>({a})
{v} = ({a}.abs() + 0.5).<<log()|sqrt()|rsqrt()|reciprocal()|pow({s})|log1p()>>
{v} = torch.<<maximum|minimum|atan2|logaddexp>>({a}, {b})
{v} = {a}.<<clamp({s})|clamp(-0.3, 0.7)|lerp({b}, 0.3)|addcmul({b}, {c}, value={s})|fmod({s})>>
{v} = {i} <<+|-|*|//|%|/>> <<{k}|-3|{n}|({j} + 1)>>
{v} = {t}.to(torch.<<int64|int32|int16|bool>>)
{v} = {n}
"""
MASKS = """
{v} = {t} << <|==|!=|<= >> <<{u}|{s}|0|{n}>>
{v} = <<~{m}|{m} & mask|{m} ^ mask|{m}.any({d})|{m}.all({d}, keepdim=True)|{m}.sum({d})>>
{v} = torch.where({m}<<|.unsqueeze(-1)>>, {a}, <<{b}|{s}|self.b>>)
{v} = {a}.masked_fill({m}<<|.unsqueeze(-1)>>, {s})
{v} = {t}[{m}]
{v} = {t}.<<tril|triu>>(<<0|1|-1>>)
{v} = {m}.nonzero()
{v} = torch.arange({n}) + {k}
"""
INDEXING = """
{v} = <<F.embedding({i}, self.w)|self.b[{i}.contiguous()]|F.embedding({i}, self.w, padding_idx=0)>>
{v} = {a}[<<..., {i}[0]|[0, -1, 0]|torch.arange(len({a})), -1|:, [0, 0]>>]
{v} = {a}.gather(-1, {i}.unsqueeze(-1))
{v} = {a}.<<scatter|scatter_add>>(-1, ids.unsqueeze(-1), {b}[..., :1])
{v} = {a}.index_select({d}, {i}.flatten() % {a}.shape[{d}])
{v} = torch.<<cat|stack>>([{t}, {u}], {d})
{v} = {t}.<<flip({d})|roll({n}, {d})|repeat_interleave({k}, {d})|tile({k})>>
{v} = F.pad({a}, <<(1, 2)|(0, 0, {k}, 0)|(-1, 1)>>)
{v} = F.one_hot({i}, x.shape[-1])
"""
REDUCTIONS = """
{v} = {t}.sum(<<|{d}|{d}, {keep}>>)
{v} = {a}.<<mean|amax|amin|logsumexp|argmax|prod>>({d}, {keep})
{v} = {a}.<<var|std>>({d}, correction=<<0|1>>, keepdim={keep})
{v} = {a}.<<max|min>>({d})[<<0|1>>]
{v} = {a}.<<softmax|log_softmax|cumsum>>({d})
{v} = {a}.norm(<<1|2>>, {d})
{v} = {a}.<<sort({d})|topk({k}, {d})>>[0]
"""
LAYERS = """
{v} = F.linear({a}, self.w<<|, self.b>>)
{v} = <<{a} @ {b}.mT|{a} @ self.w|{a}.mT @ {b}|{a} @ self.b|torch.einsum("...c,...c", {a}, {b})>>
{v} = F.layer_norm({a}, {a}.shape[-1:]<<|, self.g|, self.g, self.b>>)
{v} = <<F.rms_norm({a}, {a}.shape[-1:], self.g)|F.normalize({a}, dim={d})>>
{v} = F.batch_norm({a}.mT, self.mean, self.variance, self.g, self.b, {keep})
{v} = <<F.group_norm({a}.mT, 2, self.g, self.b)|F.instance_norm({a})>>
{v} = F.conv1d({a}.mT, self.k, self.b, {k}, 1)
{v} = F.<<max|avg>>_pool1d({a}, 2, {k})
{v} = attend({a}, {b}, {c}.expand_as({b})<<|, is_causal=True|, mask[:, None]|, scale=0.3>>)
{v} = attend(heads({a}), heads({b}), heads(-{b})<<|, is_causal=True|, mask[:, None, None]>>)
{v} = attend(heads({a}), heads(y), heads(x), (x @ y.mT)[:, None]<<|.detach()>>)
{v} = F.conv2d(<<{a}|{a}[..., None].transpose(1, 2)>>, self.k[..., None], <<self.b|None>>, 1, 1)
{v} = F.<<max_pool2d|avg_pool2d|adaptive_avg_pool2d|interpolate>>({a}, <<2|(3, 2)>>)
{v} = F.batch_norm(heads({a}), None, None, training=True)
{v} = checkpoint(lambda t: F.linear(t, self.w).tanh(), {a}, use_reentrant=False)
"""
LOSSES = """
{v} = F.<<mse|l1|smooth_l1|huber>>_loss({a}, {b}.expand_as({a}), reduction="<<mean|sum|none>>")
{v} = F.cross_entropy({a}.mT, ids<<|, ignore_index=1|, label_smoothing=0.1|, reduction="none">>)
{v} = F.nll_loss({a}.flatten(0, -2), {i}.flatten(), self.total.abs())
{v} = F.binary_cross_entropy_with_logits({a}, {b}.sigmoid()<<|.detach()>>)
{v} = F.<<cosine_similarity({a}, {b}, {d})|kl_div({a}, {b}.softmax(-1), reduction="sum")>>
"""
CONTROL = """
{v} = <<Reverse.apply({a}, {s})|Doubled.apply({a} + 1)|Doubled.apply({a})>>
{v}a, {v}b = Pair.apply({a})
{v} = {a}.tanh() if {n} << > |==>> {p} else {b}
{v} = {a} * 2 if <<{m}.any()|mask[0, 0]|ids.max() > 1>> else {a}
if {n} % 2: {a}.mul_({s})
{v} = sum(row * (i + 1) for i, row in enumerate({a}[:3]))
"""
_FAMILIES = (VIEWS, VIEWS, WRITES, ARITHMETIC, MASKS, INDEXING, REDUCTIONS, LAYERS, LOSSES, CONTROL)
STATEMENTS = [line for family in _FAMILIES for line in family.strip().splitlines()]
