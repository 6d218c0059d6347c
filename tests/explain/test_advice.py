"""Each mistake gets its advice, and the program runs once that advice is followed."""

import io
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils import data

import safetorch
from safetorch._compat.autograd import SEES_RESULT_SHAPES

NAMES = {"torch": torch, "nn": nn, "F": F, "np": np, "optim": optim, "data": data, "io": io}
SETUP = """
rand, m, x, image = torch.rand, nn.Linear(2, 2), torch.rand(3, 2), torch.rand(1, 3, 8, 8)
class Pair(nn.Module):
    def forward(self, x, other):
        return x + other
class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * 2)
def saved(thing, save=torch.save):
    file = io.BytesIO()
    save(thing, file)
    return io.BytesIO(file.getvalue())
def loader_of(sample):
    return data.DataLoader([sample] * 4, 2)
"""
# A program in which <the mistake|the advised edit> marks the difference; words of the note.
CALLS = [
    ("Pair<|()>.eval()", "no instance has been made"),
    ("Pair<|()>(x, x)", "`x` went to its constructor"),
    (
        "class N(nn.Module):\n def <__int__|__init__>(self, n): super().__init__()\nN(3)",
        "rename `__int__` to `__init__`",
    ),
    ("class N(nn.Module):\n def forward(<|self, >x): return x\nN()(x)", "make `self` the first"),
    ("optim.Adam(m.parameters(), <weight_deacy|weight_decay>=1)", "did you mean weight_decay"),
    ("optim.Adam(m.parameters()<, momentum=0.9|>)", "leave momentum out"),
    (
        "o = optim.SGD(m.parameters()); optim.lr_scheduler.CosineAnnealingLR(o, <0|1>).step()",
        "the T_max of CosineAnnealingLR is 0",
    ),
    (
        "o = optim.SGD(m.parameters()); optim.lr_scheduler.<|Multi>StepLR(o, [3]).step()",
        "MultiStep",
    ),
    ("n = '3'; nn.Linear(<n|int(n)>, 4)", "the in_features of Linear, `n`, is a str"),
    ("nn.Dropout(<None|0.1>)", "the p of Dropout is None"),
    ("p = []; p.<append|extend>(m.parameters()); optim.SGD(p)", "extend(...) in place of append"),
    ("F.cross_entropy(image, image[0, 0].long()<|.unsqueeze(0)>)", "long().unsqueeze(0)"),
    ("for i in range(<8|3>): x[i]", "`i` counts through `range(8)`"),
    ("batch_size = 3; rand(<batch_size|2>, 4).view(2, 2, 2)", "`batch_size` is 3"),
    (
        "net = nn.Sequential(m<|, nn.BatchNorm1d(2)>)\n"
        "net.load_state_dict(nn.Sequential(m, nn.BatchNorm1d(2)).state_dict())",
        "the saved model has more norm layers",
    ),
    ("k = x.bfloat16(); q = x.T<|.bfloat16()>; q @ k", "bring `q` back to that"),
    ("nn.Linear(192, 1)(image.<view(-1, 64)|flatten(1)>)", "write .flatten(1) in its place"),
    (
        "y = nn.Conv2d(3, 3, 1)(image); nn.Linear(192, 1)(y.<view(-1, 64)|flatten(1)>.relu())",
        "write flatten(1) for it",
    ),
    (
        "nn.Embedding(<4|5>, 2).load_state_dict(nn.Embedding(5, 2).state_dict())",
        "the vocabulary differs",
    ),
    ("list(loader_of(np.array(['a'])<|.tolist()>))", "with .tolist()"),
    (
        "t = torch.tensor([0, 1, 255]); F.one_hot(t<|.masked_fill(t == 255, 0)>, 2)",
        "encode t.masked_fill(t == 255, 0)",
    ),
    (
        "a, b = optim.SGD(m.parameters()), optim.SGD(m.parameters()); fake = m(x).exp()\n"
        "for _ in 'ab': m(fake<|.detach()>).sum().backward()",
        "not to train what made `fake`",
    ),
    ("<m|nn.ModuleList([m])>.append(m)", "nn.ModuleList([layer])"),
    ("image + rand(1, 3, <32, 32|8, 8>)", "too far apart for a rounding"),
    ("d = rand(2, 3); best = d.argmin(<1|0>); best == rand(3)", "reduce dimension 0"),
    (
        "p = nn.utils.rnn.pack_sequence([x]); F.cross_entropy(p<|.data>, torch.ones(3).long())",
        "pass p.data",
    ),
    ("torch.load(saved(m.state_dict<|()>), weights_only=True)", "without its parentheses"),
    (
        "i = torch.tensor([[1, 0]]); v = rand(2); x.scatter(0, i, v<|.reshape(i.shape)>)",
        "pass v.reshape(i.shape)",
    ),
    ("F.conv_transpose2d(image, rand(<4|3>, 1, 2, 2))", "expects 4 channels"),
    ("nn.Conv2d(<3|6>, 1, 1)(rand(1, 6, 4, 4))", "for pretrained weights, load them first"),
    (
        "def net(n): return nn.Sequential(*(nn.Linear(n, n) for _ in 'abc'))\n"
        "net(<8|2>).load_state_dict(net(2).state_dict())",
        "a width is 8 in the model and was 2",
    ),
    (
        "n = <1|2>; F.binary_cross_entropy(x[:, :n], x.view(-1, n))",
        "this line has `x` (3, 2), `n` = 1",
    ),
    (
        "loader = data.DataLoader([1]); it = iter(loader); next(it); next(<it|iter(loader)>)",
        "has no batch left",
    ),
    ("boxes = torch.tensor([])<|.reshape(0, 4)>; boxes[:, :2]", "`boxes` (0,) is empty"),
    (
        "net = nn.ModuleDict({'fc': m}); loaded = net.state_dict(); <loaded|net>.fc",
        "`loaded` is a dict of saved weights",
    ),
    ("F.conv2d(image, image, stride=<1.0|1>)", "conv2d has stride=1.0, and needs ints"),
    ("w = rand(3); F.binary_cross_entropy(x, x, w<|[:, None]>)", "pass w[:, None]"),
    (
        "class N(nn.Linear):\n def forward(self, x): return super().forward(x.flatten(1))\n"
        "N(192, 1)(image[0]<|.unsqueeze(0)>)",
        "N was called with (3, 8, 8)",
    ),
    ("rand(<4|3>, 5, 6).view(1, 3, 5, 6)", "convert it to RGB"),
    ("with torch.<no_grad|enable_grad>(): m(x).sum().backward()", "for a saliency map"),
    ("pair = x, x; m(pair<|[0]> * 2)", "which * repeats"),
    ("nn.Linear(<|*>[2, 3])", "spread them: nn.Linear(*[2, 3])"),
    ("c, heads = 8, <3|4>; image.view(1, 3, 8, heads, c // heads)", "`c // heads` has dropped"),
    ("rand(2, <3|4>, 5).view(2, -1, 4, 5)", "3 would have to be a multiple of 4"),
    ("torch.arange(<3|1>).item()", "use batch_size=1"),
    ("y = rand(1); f'{y<|.item()>:.2f}'", "format its .item()"),
    ("m(x).sum().backward(); m.bias.grad<_|.>zero_()", "did you mean m.bias.grad.zero_"),
    ("x[torch.tensor([<200|2>])]", "check the units"),
    ("nn.Sequential(nn.Flatten(<0|1>), nn.Linear(2, 1))(x)", "that is 3 samples of 2"),
    (
        "class N(nn.Sequential):\n def forward(self, x): return self[1](self[0](x)[0])\n"
        "N(nn.GRU(2, 4<|, bidirectional=True>), nn.Linear(8, 1))(x)",
        "pass bidirectional=True",
    ),
    ("n = <float('inf')|len(x)>; torch.empty(2, n)", "count the items themselves"),
    ("both = torch.cat((x, x), <0|-1>); nn.Linear(4, 1)(both)", "to join features, pass dim=-1"),
    ("y = m(x); loss = <torch.tensor(0.0)|y.sum() * 0>; loss.backward()", "output.sum() * 0"),
    (
        "class N(nn.GRU):\n def forward(self, x): return super().forward(x)[0] * rand(3, <4|8>)\n"
        "N(2, 4, bidirectional=True)(x)",
        "produce 8",
    ),
    (
        "class N(nn.Linear):\n def forward(self, x): return x.view(3, 1, <5|self.in_features>)\n"
        "N(8, 1)(rand(3, 1, 2, 4))",
        "2 x 4 is `self.in_features`",
    ),
    (
        "class N(nn.Module):\n def forward(self, x): return m(x)\nN()({'a': x}<|['a']>)",
        "make any edit of `x` in the caller",
    ),
    (
        "y, t = rand(2, 5, 3), torch.ones(2).long(); F.cross_entropy(y<.view(-1, 3)|[:, -1]>, t)",
        "pick or pool one step",
    ),
    ("scale = rand(<4|2>)\nx * (1 + scale)", "`scale` comes from <string>:1"),
    (
        "class S(data.Sampler):\n <__iter__|__len__> = lambda self: 3\n"
        "len(data.DataLoader(x, sampler=S()))",
        "takes its length from S",
    ),
    ("nn.ModuleList(<m, m|[m, m]>)", "give it one list"),
    ("F.dropout(x, <trainig|training>=True)", "did you mean training"),
    ("<nn.Sequential(Pair())|nn.ModuleList([Pair()])[0]>(x, x)", "call each yourself"),
    ("h = rand(1, 4); nn.LSTM(2, 4)(x, <h, h|(h, h)>)", "as one tuple"),
    ("nn.MultiheadAttention(2, 1)(x<|, x, x>)", "the same tensor three times"),
    ("Pair()(x<|, x>)", "pass other too"),
    ("nn.Sequential(m, <None|nn.Identity()>)(x)", "layer '1' of the Sequential"),
    ("layer = m<,|>\nlayer(x)", "remove the comma"),
    ("nn.<Relu|ReLU>()", "did you mean torch.nn.ReLU"),
    ("y = nn.ReLU<|()>(x); m(y)", "builds a layer and computes nothing"),
    ("optim.SGD(m.parameters<|()>, 1)", "write m.parameters()"),
    ("optim.SGD(m<|.parameters()>, 1)", "pass m.parameters()"),
    ("len(<m.parameters()|list(m.parameters())>)", "list(m.parameters())"),
    ("nn.init.xavier_uniform_(m<|.weight>)", "m.weight"),
    ("optim.SGD(m.parameters(), <'1e-3'|float('1e-3')>)", "float(...)"),
    ("m.add_module(<'a.b'|'a.b'.replace('.', '_')>, nn.ReLU())", "name.replace('.', '_')"),
    ("<torch.size(x)|x.size()>", "belongs to each tensor"),
    ("<torch.float(x)|x.to(torch.float)>", "write x.to(torch.float)"),
    ("data.dataloader<|.DataLoader>(x)", "such as data.dataloader.DataLoader"),
    (
        "def hook(layer, <|args, >output): pass\nm.register_forward_hook(hook); m(x)",
        "(module, args, output)",
    ),
    (
        "m.apply(<nn.init.xavier_uniform_|lambda layer: nn.init.xavier_uniform_(layer.weight)>)",
        "hands on layer.weight",
    ),
    ("net = nn.Sequential(m); net[<1|0>]", "`net` has no layer 1"),
    ("nn.ModuleDict({<1|str(1)>: m})", "str(key)"),
    ("optim.Adam(<m.parameters(), m.parameters()|[*m.parameters()]>)", "join them in one list"),
    ("optim.Adam(<|[>{'params': m.parameters()}<|]>)", "a group goes in a list"),
    (
        "o = optim.SGD(m.parameters()); s = optim.lr_scheduler.StepLR(o, 1); <s|o>.zero_grad()",
        "belongs to the optimizer",
    ),
    ("m(x).sum().backward(); optim.<SparseAdam|Adam>(m.parameters()).step()", "the rest to Adam"),
    (
        "o = optim.Adam(m.parameters()); m(x).sum().backward(); o.step();"
        " m.double()\n<o|optim.Adam(m.parameters())>.step()",
        "then build the optimizer",
    ),
    (
        "m.register_full_backward_hook(lambda *_: None); nn.ReLU(inplace=<True|False>)(m(x))",
        "full backward hook",
    ),
    (
        "class G(Twice):\n def backward(ctx, g):\n  <x|(x,)> = ctx.saved_tensors\n  return g *"
        " x\nG.apply(m(x)).sum().backward()",
        "(x,) = ctx.saved_tensors",
    ),
    (
        "class G(Twice):\n def backward(ctx, g): return g<[0]|>\nG.apply(m(x)).sum().backward()",
        "each with its argument's shape",
    ),
    (
        "class G(Twice):\n def <backwards|backward>(ctx, g): return"
        " g\nG.apply(m(x)).sum().backward()",
        "no method named backward",
    ),
    (
        "class G(Twice):\n def forward(ctx, x): <ctx.save_for_backward(2)|ctx.n = 2>; return x"
        " * 2\nG.apply(m(x))",
        "as an attribute",
    ),
]
DATA = [
    ("loader = loader_of((1, 2, 3))\nfor a, b<|, c> in loader: pass", " parts, for 2 names"),
    ("loader = loader_of((1, 2))\nfor i, <a, b|(a, b)> in enumerate(loader): pass", "(x, y)"),
    (
        "loader = loader_of((x, 2))\nfor <a, b|i, (a, b)> in enumerate(loader): m(a)",
        "the counter of enumerate",
    ),
    (
        "loader = loader_of({'a': x, 'b': x})\nfor <a, b|batch> in loader: <a|batch['a']>.cpu()",
        "batch['a']",
    ),
    ("for a, b in loader_of((x, <'cat'|0>)): b.to('cpu')", "such as the class index"),
    ("part = data.Subset(data.TensorDataset(x), [0]); part<|.dataset>.tensors", "part.dataset"),
    ("next(iter(data.DataLoader(<zip(x, x)|list(zip(x, x))>)))", "has no __len__"),
    ("a = np.ones(3); data.TensorDataset(<a|torch.from_numpy(a)>)", "torch.from_numpy"),
    ("data.random_split(x, [1, <1|len(x) - 1>])", "2 in all"),
    ("d = data.TensorDataset(x); data.ConcatDataset(<d, d|[d, d]>)", "give it one list"),
    ("list(data.DataLoader(data.Subset(data.TensorDataset(x), [0, <3|2>])))", "beyond the 3 that"),
    ("list(data.DataLoader(loader_of(x)<|.dataset>))", "pass its .dataset"),
    ("data.TensorDataset(<[1, 2]|torch.as_tensor([1, 2])>)", "torch.as_tensor"),
    ("data.TensorDataset(x, x).<targets|tensors[1]>", "dataset.tensors[1]"),
    ("data.random_split(x, <[2.0, 1.0]|[2, 1]>)", "give whole numbers"),
    ("data.WeightedRandomSampler(rand(2)[x[:, :1].long()<|.flatten()>], 3)", "labels.flatten()"),
    (
        "w = {k: v.numpy() for k, v in m.state_dict().items()}\nm.load_state_dict(<w|{k:"
        " torch.as_tensor(v) for k, v in w.items()}>)",
        "{k: torch.as_tensor(v) for k, v in w.items()}",
    ),
    ("torch.<jit.|>load(saved(m.state_dict()))", "read it with torch.load"),
    ("import pickle; <pickle|torch>.load(saved(m.state_dict()))", "read it with torch.load"),
]
VALUES = [
    ("w = {0: 1.0}; torch.tensor(np.array(<w.values()|list(w.values())>))", "np.array(list(...))"),
    ("a = np.ones(2, object); torch.tensor(a<|.astype('float32')>)", "a.astype('float32')"),
    ("<loss, n|n, loss> = (lambda: (0.5, m(x).sum()))(); loss.backward()", "the graph is on `n`"),
    ("loss = m(x).sum()<.item()|>; loss.backward()", "drop the .item()"),
    ("x.detach<|()>.numpy()", "write x.detach()"),
    ("x.max(1)<|.values>.view(-1)", "x.max(1).values"),
    ("x.requires_grad<|_>(True)", "x.requires_grad_("),
    ("x[0] = <[1, 2]|torch.as_tensor([1, 2])>", "torch.as_tensor([1, 2])"),
    ("a = np.ones(2); nn.Parameter(<a|torch.from_numpy(a).float()>)", "torch.from_numpy(a)"),
    ("b = nn.Linear(2, 2, False)\n<|if b.bias is not None: >b.bias.data.zero_()", "is not None"),
    (
        "model = nn.Sequential(m).state_dict()\n"
        "<model|net = nn.Sequential(m); net.load_state_dict(model); net>.to('cpu')",
        "net.load_state_dict(model)",
    ),
    ("m.load_state_dict(m<|.state_dict()>)", "m.state_dict()"),
    (
        "a = m.bias[0].cos(); r = torch.<tensor|stack>([a, a]); loss = r.sum(); loss.backward()",
        "join those tensors with torch.stack",
    ),
    ("s = x - 1; torch.normal(x, s<|.exp()>)", "log_std.exp()"),
    ("torch.randint(3, 3<| + 1>, (2,))", "high + 1"),
    ("n = torch.tensor([1, -1]); torch.bincount(n<|[n.ge(0)]>)", "leave out negative ones"),
    (
        "losses = [x.sum(), x.sum()]; torch.mean(<losses|torch.stack(losses)>)",
        "join them into one tensor",
    ),
    ("h = rand(1, 4), rand(1, 4); nn.GRU(2, 4)(x, h<|[0]>)", "pass h[0] alone"),
    ("p = x.max(1); (p<|.indices> == x[:, 0]).sum()", "compare its .indices"),
    ("nn.Parameter(<np.ones(3)|torch.as_tensor(np.ones(3))>)", "torch.as_tensor"),
    ("torch.fft.fft(m(x))<|.abs()>.sum().backward()", "make the loss real"),
    ("y = m(x); (y + y<|.detach()> // 2).sum().backward()", "depends on floor_divide"),
    ("F.cross_entropy(x, x[:, 0].long(), m.bias<|.detach()>)", "pass it with .detach()"),
    ("row = m(x)[0]; row.<detach_|detach>()", "write row.detach()"),
    ("x<.shape = (2, 3)| = x.reshape(2, 3)>", "x = x.reshape(...)"),
]
ARGUMENTS = [
    ("image.<transpose|permute>(0, 2, 3, 1)", "image.permute("),
    ("<torch.max(x, 0.5)|x.clamp(min=0.5)>", "x.clamp(min=value)"),
    ("x.<max|amax>((0, 1))", "x.amax("),
    ("torch.randint(0, 9, <5|size=(5,)>)", "size=(n,)"),
    ("torch.zeros(3, dtype=<np|torch>.float32)", "torch.float32"),
    ("torch.<Tensor|tensor>([1], dtype=torch.long)", "with a small t"),
    ("<torch.LongTensor(x)|x.long()>", "tensor.long()"),
    ("nn.Conv2d(3, 1, 3, padding=3 </|//> 2)(image)", "divide with //"),
    ("torch.cat(<map(abs, x)|list(map(abs, x))>)", "list(...)"),
    ("x.sum(1, <keep_dims|keepdim>=True)", "write keepdim="),
    ("x.topk(4 </|//> 2)", "the k given to `x.topk` is a float"),
    ("torch.flip(x, <0|(0,)>)", "takes its dims as a tuple"),
    ("range(x.size(<|0>))", "x.size(0)"),
    ("y = m(x); y<.logits|>", "use y itself"),
    ("o = optim.SGD(m.parameters(), 1); o.<lr|param_groups[0]['lr']>", "o.param_groups[0]['lr']"),
    ("F.pad(image, <1|(1, 1, 1, 1)>)", "(n, n, n, n)"),
    ("x.view(<|*>x.shape, 1)", "*x.shape"),
    ("x.view(<None|-1>, 2)", "-1 stands for"),
    ("torch.where(x.bool(), x<|, 0>)", "two choices"),
    ("n = x.long(); n<|.float()>.pow(-1)", "write n.float()"),
    ("nn.LSTM(2, 4, 2, <|dropout=>0.5)", "by keyword"),
    ("nn.Conv2d(3, 3, 3, <|padding=>0)(image)", "the stride comes before the padding"),
    ("nn.MaxPool<1|2>d((2, 2))(image[0])", "use the 2d layer"),
    ("F.pad(x, (1, 1, 1<|, 1>))", "(left, right, top, bottom)"),
    ("F.mse_loss(x, x, reduction='<avg|mean>')", "reduction='mean'"),
    ("nn.init.kaiming_normal_(x, nonlinearity='<gelu|relu>')", "no gain for gelu"),
    ("F.dropout(x, training=m.train<|ing>)", "training=self.training"),
    ("<x.masked_fill(x.bool(), x)|torch.where(x.bool(), x, x)>", "torch.where(mask, values, x)"),
    ("torch.set_rng_state(<x|torch.get_rng_state()>)", "get_rng_state()"),
]
SHAPES = [
    ("F.interpolate(x<|[None, None]>, (4, 4), mode='bilinear')", "x[None, None]"),
    ("F.interpolate(image, image.shape<|[-2:]>)", "image.shape[-2:]"),
    ("nn.AvgPool<1|2>d(2)(image)", "use the 2d form"),
    ("nn.Conv2d(6, 1, 1)(rand(1, 6, 6, 4, 4)<|.squeeze(0)>)", ".squeeze(0)"),
    (
        "a = rand(2, 7, 4); nn.BatchNorm1d(4)(a<|.movedim(-1, 1)>)<|.movedim(1, -1)>",
        "norm(x.movedim(-1, 1)).movedim(1, -1)",
    ),
    ("nn.Conv2d(1, 2, 3)(rand(5, 16)<|.reshape(-1, 1, 4, 4)>)", ".reshape(-1, 1, 4, 4)"),
    ("rnn = nn.LSTM(2, 4); out, <h, c|(h, c)> = rnn(x)", "write out, (h, c) ="),
    ("rnn = nn.LSTM(2, 4); out, h = rnn(x); h<|[0]>.squeeze(0)", "write h[0] for h"),
    ("guess = rand(8, 3).argmax(<0|1>); guess == rand(8)", "use dimension 1"),
    (
        "mask = rand(2, 5).bool(); rand(2, 4, 5, 5).masked_fill(mask<|[:, None, None, :]>, 0)",
        "mask[:, None, None, :]",
    ),
    ("pe = rand(5, 1, 2); rand(3, 5, 2) + pe<|.transpose(0, 1)>", "pe.transpose(0, 1)"),
    ("y = m(x)<.argmax(1).float()|>; loss = y.sum(); loss.backward()", "use the raw scores"),
    (
        "a = np.ones((2, 3, 4, 5)); torch.from_numpy(a).permute(<2, 0, 1|0, 3, 1, 2>)",
        "(2, 3, 4, 5)",
    ),
    (
        "mask = torch.ones(1, 8, 8, 3).long(); F.cross_entropy(image, mask<|.select(-1, 0)>)",
        "mask.select(-1, 0)",
    ),
    ("F.cross_entropy(x, x[:, 0].long(), rand(1, 2)<|.flatten()>)", ".flatten()"),
    ("torch.stft(rand(99, 2)<|.T>, 16, window=rand(16), return_complex=True)", "transpose it"),
    ("nn.MultiheadAttention(8, <3|4>)", "width of 8 equally among 3 heads"),
    ("optim.SGD([<m|*m.parameters()>], 1)", "*m.parameters()"),
    ("x.view(6 </|//> 2, 2)", "divide with //"),
    ("a, b = rand(2, 6).<split|chunk>(2, 1)", "chunk(2, dim)"),
    (
        "maps = nn.Conv2d(3, 2, 1)(rand(5, 3, 2, 2))\n"
        "F.cross_entropy(nn.Linear(<2|8>, 3)(maps.<view(-1, 2)|flatten(1)>), rand(5).long())",
        "turned (5, 2, 2, 2) into (20, 2)",
    ),
    (
        "a, mask = rand(6, 5, 2), rand(<6, 6|5, 5>)\n"
        "nn.TransformerEncoderLayer(2, 1, batch_first=True)(a, mask)",
        "build it with shape (5, 5)",
    ),
    (
        "a, pad = rand(6, 5, 2), rand(6, 5).bool()\n"
        "nn.MultiheadAttention(2, 1<|, batch_first=True>)(a, a, a, pad)",
        "pass batch_first=True",
    ),
    (
        "a, mask = rand(5, 3, 4), rand(3, 5, 5)\n"
        "nn.MultiheadAttention(4, 2)(a, a, a, attn_mask=mask<|.repeat_interleave(2, dim=0)>)",
        "mask.repeat_interleave(2, dim=0)",
    ),
    ("t = torch.tensor([0, 1]); F.cross_entropy(x[0], t<|.argmax()>)", "t.argmax()"),
    (
        "t = torch.ones(3).long(); F.binary_cross_entropy_with_logits(x[:, :1],"
        " t<|.unsqueeze(-1).float()>)",
        "t.unsqueeze(-1).float()",
    ),
    (
        "y = nn.Conv2d(3, 1, 8)(rand(2, 3, <20, 20|8,"
        " 8>)).sigmoid().flatten(1)\nF.binary_cross_entropy(y, torch.ones(2, 1))",
        "a flattened 13 x 13 map",
    ),
    ("rand(30, 7).view(<8|-1>, 10, 7)", "the last batch is often smaller"),
    ("a = rand(2, 1, 13); nn.BatchNorm1d(13)(a<|.squeeze(1)>)", "a.squeeze(1)"),
    (
        "class N(nn.ModuleList):\n def forward(self, x): return"
        " self[1](self[0](x)[0])\nN([nn.GRU(2, 4, bidirectional=True), nn.Linear(<4|8>, 1)])(x)",
        "a bidirectional RNN gives twice",
    ),
    ("values, places = torch.max(x<|, dim=1>)", "only along a dimension"),
    ("values, places = x.<argmax|max>(1)", "argmax gives only the positions"),
    ("x<|.unsqueeze(0)>.shape[2]", "there is no dimension 2"),
    ("x<|.unsqueeze(1)>.expand(-1, <3, 2|4, 2>)", "x.unsqueeze(1).expand(...)"),
    (
        "v = rand(3); torch.distributions.Normal(x, 1, True).log_prob(v<|.unsqueeze(-1)>)",
        "unsqueeze(-1) them",
    ),
    ("nn.Conv2d(3, 3, 3, padding=<'SAME'|'same'>)", "in small letters"),
    ("nn.TransformerEncoderLayer(4, 2, activation=<'silu'|F.silu>)", "activation=F.silu"),
    ("torch.arange(5, 0, <1|-1>)", "a negative step"),
    ("torch.func.grad(lambda v: (v * 2)<|.sum()>)(x)", "must return one number"),
    ("torch.autograd.functional.hessian(lambda v: (v * v)<|.sum()>, x)", "must return one number"),
    ("torch.vmap(torch.dot<|, in_dims=(0, None)>)(x, rand(2))", "in_dims=(0, None)"),
    ("torch.vmap(lambda v: v.sum()<.item()|>)(x)", "drop .item()"),
    ("optim.lr_scheduler.MultiStepLR(optim.SGD([x], 1), <10|[10]>)", "milestones=[30, 60]"),
    ("optim.lr_scheduler.ReduceLROnPlateau(optim.SGD([x], 1), <|factor=>0.1)", "by keyword"),
    ("torch.zeros(5, 2).index_add(0, torch.arange(<2|3>), x)", "each of the 3 slices"),
    ("t = torch.ones(3, 1); nn.CosineEmbeddingLoss()(x, x, t<|.squeeze(-1)>)", "t.squeeze(-1)"),
    ("s = x[:, :1]; nn.MarginRankingLoss()(s, s, torch.ones(3)<|.unsqueeze(-1)>)", "one shape"),
    ("nn.TripletMarginLoss()(x, x, rand(2)<|.expand_as(x)>)", ".expand_as(anchor)"),
    ("nn.Fold((4, 4), 2<|, stride=2>)(F.unfold(rand(1, 3, 4, 4), 2, stride=2))", "room for 9"),
    ("torch.distributions.Categorical(x).<rsample|sample>()", "draw with sample()"),
    ("m.register_forward_hook(lambda a, b<|, c>: None); m(x)", "(module, args, output)"),
    ("torch.zeros(<-1|1>, 2)", "has come out negative"),
    ("a = np.ones((2, 2))[::-1]; torch.tensor(a<|.copy()>)", "runs backwards"),
    ("t = torch.tensor([0, 255]); F.one_hot(t<| // 255>, 2)", "pass t // 255"),
    ("F.pad(image, (0, 9, 0, 0), mode=<'reflect'|'replicate'>)", "mode='constant' or 'replicate'"),
    ("F.interpolate(image, <(16, 20, 3)|(16, 20)>, mode='bilinear')", "pass (16, 20);"),
    (
        "y = nn.Conv2d(3, 2, 1)(rand(4, 3, 1, 1))\n"
        "F.cross_entropy(y.<view(-1, 4)|flatten(1)>[:, :2], torch.ones(4).long())",
        "write flatten(1) for that view",
    ),
    (
        "a, pad = rand(2, 5, 4), torch.zeros(2, 5).bool()\n"
        "nn.TransformerDecoderLayer(4, 2, batch_first=True)"
        "(a, a, <tgt_mask|tgt_key_padding_mask>=pad)",
        "as tgt_key_padding_mask",
    ),
    ("torch.<cat|stack>((x, x), dim=2)", "use torch.stack"),
    ("n = torch.ones(3); x.repeat_interleave(n<|.long()>, 0)", "n.long()"),
    ("a = x.double(); nn.PReLU()(a<|.float()>)", "a.float()"),
    ("torch.take(x, torch.tensor([<9|5>]))", "below 6"),
    ("torch.take_along_dim(x, x.<amax|argmax>(1, True), 1)", "what argmax"),
    ("x <-|=> nn.Linear(2, 4)(x)", "an assignment may be meant"),
    ("width = 64 * (4 / 64); nn.Conv2d(3, <width|int(width)>, 1)", "pass int(width)"),
    ("nn.Conv2d(3, 3, 1, <|bias=>True)(image)", "landed in the place of stride"),
    (
        "v = x\nfor _ in x:\n y = torch.cat([x, v], 1)\n v = y.amax(1<|, keepdim=True>)",
        "further down in a loop",
    ),
    (
        "ids, tables = torch.ones(3).long(), [nn.Embedding(2, 2), nn.Embedding(2, 2)]\n"
        "<nn.Sequential(*tables)(ids)|torch.cat([table(ids) for table in tables])>",
        "nn.ModuleList",
    ),
    (
        "rnn, a = nn.GRU(2, 4<|, batch_first=True>), rand(3, 7, 2)\n"
        "F.cross_entropy(rnn(a)[1][-1], torch.ones(3).long())",
        "batch_first=True",
    ),
    (
        "a = rand(2, requires_grad=True); y = a * 2; torch.autograd.grad(y<|.sum()>, a)",
        "`y` has shape (2,)",
    ),
    ("nn.BatchNorm<1d(5)|2d(3)>(image)", "not assigned twice"),
    ("rand(1, 2, 3, 4).<squeeze|mean>(3).permute(0, 2, 1)", "reduce it with mean(3)"),
    ("t = torch.tensor([1, 0, 1]).byte(); x[torch.arange(3), t<|.long()>]", "write t.long()"),
    (
        "m.load_state_dict({k<[2:]|.removeprefix('m.')>: v for k, v in m.state_dict().items()})",
        "cut off",
    ),
    ("a = rand(1, 1, <5, 5|6, 6>); a[..., ::2, ::2] = F.max_pool2d(a, 2)", "rounded an odd size"),
    ("rand(2, 5, 5, 3).permute(<0, 4, 1, 2, 3|0, 3, 1, 2>)", "permute(0, 3, 1, 2)"),
    (
        "nn.ModuleDict({'new': m}).load_state_dict(m.state_dict(prefix=<'old.'|'new.'>))",
        "'old' to 'new'",
    ),
    ("torch.from_numpy(<3|np.array(3)>)", "is an int"),
    ("nn.MSELoss(<)(x, x, reduction='sum'|reduction='sum')(x, x>)", "option of the constructor"),
    ("nn.Conv2d(58, 29, 1, groups=<2|29>)", "58 channels in and 29 out"),
    ("ys = [[x, x], [x]]; ys<|[0][0]>.size()", "ys[0][0]"),
    ("i = x[0].nonzero(); x[0].scatter(0, i<|.squeeze(-1)>, 1.0)", "i.squeeze(-1)"),
    (
        "keep = x[:, 0].bool()<[0]|>; F.cross_entropy(x[keep], torch.ones(3).long()[keep])",
        "use the whole mask",
    ),
    ("x[torch.arange(2), 0] = rand(3)<|[torch.arange(2)]>", "each of the 2 places"),
    (
        "class N(nn.Module):\n def forward(self, x): y = self.a(x); return self.<a|b>(y)\n"
        "n = N(); n.a, n.b = nn.Linear(2, 4), nn.Linear(4, 1); n(x)",
        "once already",
    ),
    ("nn.ReLU(<10, |>inplace=False)", "already been taken for inplace"),
    ("rand(1, <10|9>, 4).reshape(-1, 3, 3, 4)", "10 would have to be 3 x 3"),
    ("w = rand(5, 3, 2, 2); F.conv_transpose2d(image, w<|.transpose(0, 1)>)", ".transpose(0, 1)"),
    (
        "a = torch.zeros(3, 2); x[torch.arange(3), a<|[:, 0].long()>]",
        "one whole number for each place",
    ),
    ("h = rand(1, 1, 4); nn.GRU(2, 4)(x[:, None], h[None]<|.squeeze(0)>)", "h[None].squeeze(0)"),
    ("rand(2, 5, 1, 1).view(<4|2>, 5)", "this batch has 2 samples"),
    ("i = np.uint8([1, 0, 1]); x[np.arange(3), i<|.astype('int64')>]", "i.astype('int64')"),
    ("torch.cat(<x, x|[x, x]>, 1)", "one list of tensors"),
    ("a = image[0]; F.interpolate(a<|[None]>, None, 0.5, 'bilinear', antialias=True)", "a[None]"),
    ("n = <35|33>; rand(1, n, 2).view(1, n // 3, 3, 2)", "35 is no multiple of 3"),
    (
        "F.cross_entropy(torch.cat([m(x), m(x)]<|, dim=1>), torch.ones(3).long())",
        "a cat in the model joins 2",
    ),
    (
        "s = nn.Sequential()\nfor n in (2, 3): s.add_module(<|f>'a{n}', nn.Linear(n, n + 1))\ns(x)",
        "f-string",
    ),
    (
        "nn.Sequential(m, nn.Linear(2, 1).double())<(x)|.double()(x.double())>",
        "convert the whole model with .double()",
    ),
    ("y = m(x)[:, 0]; y.backward(rand(3, 1)<|.reshape([3])>)", "reshape it to [3]"),
    ("a = rand(3, 1); a[:] = a + x.amax(1<|, keepdim=True>)", "broadcast to a square"),
    ("nn.GRU(2, <1|4>)(x, rand(1, 4))", "hidden_size=4"),
    (
        "n = np.float64(2)\n"
        "F.binary_cross_entropy_with_logits(x, x, pos_weight=<n|torch.tensor(n)>)",
        "torch.tensor(",
    ),
    (
        "a = rand(2, requires_grad=True)\n"
        "torch.autograd.grad(m(x).sum(), a<|, materialize_grads=True>)",
        "materialize_grads=True",
    ),
    (
        "body = nn.Sequential(); body.fc = <nn.Linear(2, 5)|nn.Identity()>\n"
        "nn.Sequential(body, m)(x)",
        "'0.fc' is an old head",
    ),
    ("s = nn.Sequential(m); s<.head|[0]> = nn.Linear(3, 1); s(rand(4, <2|3>))", "assign by index"),
    (
        "t = torch.tensor([0, 1, 225]); F.cross_entropy(x, t<|, ignore_index=225>)",
        "ignore_index=225",
    ),
    ("t = torch.ones(3).long(); <t|F.one_hot(t, 2)> * x", "F.one_hot(t, 2)"),
    ("t = torch.ones(3).long(); F.cross_entropy(x, t<.argmax(1)|>)", "class numbers already"),
    (
        "class Cache: pass\nc = Cache(); c.y = m(x).exp()\n"
        "for _ in x: <c.y|m(x).exp()>.sum().backward()",
        "`c.y`",
    ),
    ("y = m(x)<,|>\nm(y)", "remove the comma"),
    ("torch.<stack([x, rand(3, 5)])|cat([x, rand(3, 5)], dim=1)>", "dim=1"),
    ("a = rand(1, 8, 8, 8); a * image<|[:, :1]>", "load it with one channel"),
    ("t = torch.ones(3, 4).long(); F.cross_entropy(rand(9, 2), t<|[:, 1:]>.flatten())", "one step"),
    ("m.load_state_dict(<optim.SGD([x], 1)|m>.state_dict())", "an optimizer's state"),
    ("nn.Conv2d(3, 1, 1)(image<.permute(0, 3, 1, 2)|>)", "need none"),
    ("t = torch.ones(3, 5).long(); F.cross_entropy(x, t<|.select(1, 0)>)", "t.select(1, 0)"),
    ("nn.PReLU(<2|3>)(image)", "num_parameters=3"),
    ("nn.GLU(<0|1>)(x)", "two halves"),
    ("optim.SGD(<None|m.parameters()>)", "given None for its parameters"),
    ("rand(<3|6>, 2)[[2, 3, 5], :]", "at least 6 long"),
    ("rand(2, 3, <7, 7|5, 5>).view(-1, 1, 5, 5)", "its maps are 7 x 7"),
    ("state = <image|image, image>; state[1]", "such as an LSTM's (h, c)"),
    ("nn.Parameter(x.bool()<|, requires_grad=False>)", "pass requires_grad=False"),
    (
        "del m; n = nn.Module(); w = x.requires_grad_()\n"
        "<n.register_buffer('w', w)|n.w = nn.Parameter(w)>; optim.SGD(n.parameters())",
        "`w` is a buffer",
    ),
    (
        "class S(nn.Sequential):\n def __init__(self): super().__init__(m, m)\n"
        "net = S(); <net[:1]|nn.Sequential(*list(net)[:1])>",
        "nn.Sequential(*list(net)",
    ),
    ("list(data.DataLoader(x, sampler=data.RandomSampler<|(x)>))", "a sampler's class"),
    ("x.amax(1)<.squeeze(1)|>", "drop this squeeze"),
    ("<m.parameters() + m.parameters()|list(m.parameters()) + list(m.parameters())>", "both sides"),
    ("a = <np.ones(2)|torch.from_numpy(np.ones(2))>; torch.ones(a.size())", "torch.from_numpy(a)"),
    ("<any|torch.any>(x.sum().bool())", "write torch.any(...)"),
    ("m.<add_module|register_buffer>('k', x)", "register_buffer(name, tensor)"),
    ("batches = <loader_of(x)|iter(loader_of(x))>; next(batches)", "batches = iter(loader)"),
    ("optim.SGD(<[*m.weight]|[m.weight]>)", "the rows of a tensor"),
    ("head = nn.Linear(2, <7|2>)\nhead(x) + x", "`head` comes from <string>:1"),
    (
        "F.ctc_loss(rand(9, 1, 4), torch.ones(1, 3).long(), [9], [<5|3>])",
        "count each length after encoding",
    ),
    (
        "class T: pass\nt = T(); t.net = m.requires_grad_(<False|True>); del m;"
        " t.net(x).sum().backward()",
        "every parameter of `t.net` is frozen",
    ),
    (
        "class N(nn.Module):\n def forward(self, x, batch=6):\n"
        "  y = x.view(<batch|x.size(0)>, -1); return m(y)\nN()(x)",
        "in place of batch",
    ),
    (
        "class N(nn.Sequential):\n def forward(self, a, b): return self[0](a) + self[1](b)\n"
        "i = torch.tensor([0, 8]); N(nn.Embedding(9, 2), nn.Embedding(3, 2))(<i * 0, i|i, i * 0>)",
        "not swapped",
    ),
    ("nn.Conv<3|2>d(3, 1, 1)(rand(2, 3, 4, 4))", "use the 2d form"),
    ("nn.GroupNorm(<8, 2|2, 8>)", "(groups, channels)"),
    ("data.DataLoader(x, <2|4> // 4)", "has come out as 0"),
    (
        "o = optim.<SGD|Adam>(m.parameters());"
        " o.load_state_dict(optim.Adam(m.parameters()).state_dict())\nm(x).sum().backward();"
        " o.step()",
        "another kind of optimizer",
    ),
    (
        "net = nn.Sequential(); net.fc3 = <nn.Linear(2, 5)|nn.Identity()>; y = net(x); m(y)",
        "'net.fc3' is an old head",
    ),
    (
        "h = torch.zeros(2, 1, 2); y, n = nn.GRU(2, 2)(x, h[0])\nh = h<|.clone()>; h[0] = n;"
        " y.sum().backward()",
        "h.clone() before",
    ),
    ("batch_size = 4; rand(<batch_size|x.size(0)>, 2) + x", "`batch_size` is 4"),
    ("bs = 4; F.cross_entropy(rand(<bs|3>, 2), torch.ones(3).long())", "`bs` is 4"),
    ("top = x.sum(); torch.arange(3).clamp_(0, top<|.long()>)", "pass top.long()"),
    (
        "y = nn.Conv2d(3, 1, <4|8>)(image).view(-1, 1).sigmoid(); F.binary_cross_entropy(y, rand(1,"
        " 1))",
        "until the map is 1 x 1",
    ),
    (
        "del m; net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)); net[1].bias = net[0].bias\n"
        "optim.SGD([{'params': [net[0].bias]}<, {'params': [net[1].bias]}|>])",
        "tied to `net.1.bias`",
    ),
    ("nn.<LayerNorm|BatchNorm2d>(3)(image)", "nn.BatchNorm2d(3)"),
    ("F.binary_cross_entropy(image, (image * 255).round()<| / 255>)", "where they are loaded"),
    ("t = x.round() * 0 - 1; F.binary_cross_entropy(x, <t|(t + 1) / 2>)", "(target + 1) / 2"),
    ("F.binary_cross_entropy(x, x.round()< + 2|>)", "number them 0 and 1"),
    ("t = x.sum(); <t[torch.tensor([0])] += 1|torch.where(t == 0, 1, t)>", "torch.where"),
    (
        "class N(nn.Linear):\n def forward(self, x): return x @ self.weight<.data|>\n"
        "net = N(2, 2); net(x).sum().backward()",
        "may be cut at <string>:2",
    ),
    (
        "y = nn.Conv2d(3, 2, 1)(rand(3, 3, 4, 4)).<view(-1, 8)|flatten(1)>.exp(); y * x[:, :1]",
        "an earlier view turned (3, 2, 4, 4) into (12, 8)",
    ),
    (
        "y = nn.Conv3d(1, 2, 1)(rand(3, 1, 2, 4, 4)).view(<-1, 2|3, -1>, 4, 4).mean((2, 3))\n"
        "F.cross_entropy(y, torch.ones(3).long())",
        "keep 3, as size(0), first",
    ),
    (
        "def pool(): return m(x[:1])[:, :, None].squeeze(<|-1>).exp()\ny = pool(); y.softmax(1)",
        "was called on (1, 2, 1)",
    ),
    (
        "optim.SGD(<[m.bias]|m.parameters()>).load_state_dict(optim.SGD(m.parameters()).state_dict())",
        "holds 1 parameters, and the saved one held 2",
    ),
    ("t = torch.ones(3).long(); torch.<cat|stack>([t, t], 1)", "fix: for a new dimension 1"),
    ("ids = torch.tensor([0, 1]); nn.EmbeddingBag(3, 2)(ids<|.unsqueeze(0)>)", "ids.unsqueeze(0)"),
    ("<torch.outer(x, x)|x[:, :, None] * x[:, None, :]>", "a[:, :, None] * b[:, None, :]"),
    ("n = x.sum(); torch.cat([x[:1], <n|n.reshape(1, 1)>], 1)", "n.reshape(1, 1)"),
    ("torch.<cat|stack>([x[0, 0], x[0, 1]])", "use torch.stack"),
    (
        "class D(data.Dataset):\n def __init__(self): self.files = <[]|[x]>\n def __len__(self):"
        " return len(self.files)\nloader ="
        " data.DataLoader(D())\noptim.lr_scheduler.OneCycleLR(optim.SGD(m.parameters()), 1, 9 *"
        " len(loader))",
        "`loader.dataset.files` is an empty list",
    ),
    ("image[:, :, torch.ones(<4|8>, 8).bool()]", "the mask must be (8, 8)"),
    ("h = torch.zeros(1, 4); <|h = (h, torch.zeros_like(h))>\nnn.LSTM(2, 4)(x, h)", "`h` lacks c"),
    ("torch.from_numpy(np.array(['1', '2'])<|.astype(int)>)", "if it spells numbers"),
    ("x<|.argmax(1)>.view(1, -1).expand(5, 3)", "x.argmax(1)"),
    ("at = torch.eye(3)[0].nonzero().squeeze(<|1>); at.shape[0]", "squeeze(1) after nonzero()"),
    ("loss = m(x).sum(), m(x).mean(); <loss|sum(loss)>.backward()", "sum(loss)"),
    (
        "n = rand(4, 3, 2, 2); size = n.sum(1<|, keepdim=True>)\nsize = size.repeat(1, 3, 1, 1); n"
        " / size",
        "pass keepdim=True",
    ),
    (
        "t = torch.ones(4, 6).long(); F.cross_entropy(rand(20, 3), t<|[:, 1:]>.reshape(-1))",
        "drop the target's first",
    ),
    (
        "t = torch.ones(4, 5).long(); F.cross_entropy(rand(4, 6, 3)<|[:, :-1]>.reshape(-1, 3),"
        " t.view(-1))",
        "the scores have one step more",
    ),
    ("data.DataLoader(x, <'2'|2>)", "batch_size is text"),
    (
        "r = nn.utils.rnn; r.pad_packed_sequence(r.pack_padded_sequence(rand(3, 5, 3), [4, 3, 2]<|,"
        " True>))",
        "batch_first=True",
    ),
    ("image.permute(<8, 8, 8|0, 2, 3, 1>)", "8 is a size"),
    (
        "class C: saved_tensors = (x,)\nctx = C(); y<|,> = ctx.saved_tensors; y.clamp(0)",
        "y, = ctx.saved_tensors",
    ),
    (
        "s = m.state_dict(); m.register_buffer('total_ops', x); m.load_state_dict(s<|,"
        " strict=False>)",
        "profiler",
    ),
    ("net = nn.Sequential(m, nn.Dropout()); net[<1|0>].weight", "beside it, 0 have a .weight"),
    (
        "y = rand(1, 3, 7, 7); a = nn.MaxPool2d(2<|, ceil_mode=True>)(y); b = nn.Conv2d(3, 3, 1,"
        " 2)(y); a + b",
        "ceil_mode=True",
    ),
    ("torch.distributions.MultivariateNormal(x[0], <x[1]|torch.diag_embed(x[1])>)", "diag_embed"),
    ("v = rand(4)<|[..., :3]>; torch.cross(v, v, 0)", "homogeneous"),
    ("x.<transpose()|T>", "write x.T"),
    (
        "n = torch.ones(2, 1).long(); nn.utils.rnn.pack_padded_sequence(x, n<|.reshape(-1)>)",
        "n.reshape(-1)",
    ),
    ("x<.numpy()|>.unsqueeze(0)", "drop the .numpy()"),
    (
        "class N(nn.Module):\n def __init__(self): super().__init__(); self.<modules|layers> ="
        " nn.ModuleList([m])\nn = N()\nfor f in n.<modules|layers>: f(x)",
        "under another name",
    ),
    (
        "<m.save_state_dict(|torch.save(m.state_dict(), >io.BytesIO())",
        "torch.save(m.state_dict(), path)",
    ),
    ("dx, dy = image[..., 1:], image[..., 1:, :]; dx<|[..., 1:, :]> + dy<|[..., 1:]>", "crop both"),
    ("rand(5, 6, 3)<|.movedim(-1, -3)> - rand(3, 1, 1)", "has its channels last"),
    (
        "i = torch.arange(3, dtype=torch.uint8); rand(3).index_put_((i<|.long()>,), rand(3))",
        "i.long()",
    ),
    ("v = x[0]<|.unsqueeze(0)>; torch.mm(v, m.weight)", "`v` is one sample"),
    ("torch.bmm(rand(1, 2, <256|225>), rand(1, 225, 256))", "maps of 16 x 16"),
    (
        "k = rand(4, 1, 6); nn.MultiheadAttention(2, 1<|, kdim=6, vdim=6>)(x[:, None], k, k)",
        "needs 2 features",
    ),
    ("ls = [data.DataLoader([(x, 1)] * 4)]\nfor a, b, in ls<|[0]>: pass", "such as ls[0]"),
    ("p, t = x[:, :1], x[:, 0]<|.unsqueeze(1)>; torch.cat([p - t, p])", "t.unsqueeze(1)"),
    (
        "class N(nn.Module):\n def <state_dict|small_dict>(self, full=True): return"
        " {}\nnn.Sequential(N()).state_dict()",
        "N defines state_dict",
    ),
    (
        "y = rand(4, 4); y = y / torch.norm(y, 2, 1<|, keepdim=True>).repeat(1, 4)",
        "`torch.norm(y, 2, 1)` drops",
    ),
    (
        "out, t = [x, x], torch.ones(3, 2).long(); F.cross_entropy(<out, t|out[1], t[:, 1]>)",
        "out[i] with t[:, i]",
    ),
    ("y = rand(2, 3, 4); y.<view(2)|flatten(1)>", "the batch size alone"),
    ("rand(1, 4, 1, 5)<|.squeeze(2)>.permute(2, 0, 1)", "squeeze(2) it first"),
    (
        "t = torch.ones(3).long(); y = x.round(); <y|x.argmax(1)>.eq(t)",
        "compare it with x.argmax(1)",
    ),
    ("one_hot = rand(1, <7|6>, 8, 8); y = one_hot * rand(1, 6, 8, 8)", "as many classes"),
    (
        "t = torch.tensor([[0], [255], [1]]); rand(3, 4).scatter_(1, t<|.masked_fill(t == 255, 0)>,"
        " 1.0)",
        "marks pixels to ignore",
    ),
    (
        "i = torch.tensor([0, 1, 0]); s = m(x)<[:, i]|.gather(1, i[:, None]).sum()>; s.backward()",
        "gather(1, index[:, None])",
    ),
    (
        "p = m.bias.requires_grad_(False); <|p.requires_grad and >p.register_hook(print)",
        "frozen parameter",
    ),
    (
        "p = nn.utils.rnn.pack_sequence([x]); g = nn.GRU(2, 2).bfloat16()\ntry:"
        " g(p<|.to(torch.bfloat16)>)\nexcept Exception: raise",
        "p.to(torch.bfloat16)",
    ),
    (
        "rows = x.double()\ntry: m(rows[0 if x.dim() else 1]<|.float()>)\nexcept RuntimeError:"
        " raise",
        "<tensor>.float()",
    ),
    ("data.random_split(range(40), [0.5, <0.6|0.5>])", "fractions given to random_split"),
    ("y = rand(3); m(<y|x>)", "as labels do"),
    (
        "class N(nn.Module):\n def forward(self, scale, x, image): return x\nN()(<|2, >x, image)",
        "`x` has been taken for scale",
    ),
    (
        "nn.GRU(2, 4, batch_first=True)(x[None]<|.transpose(0, 1)>, rand(1, 3, 4))",
        "one step of 3 samples",
    ),
    (
        "class N(nn.Module):\n def prepare(self): self.val = 1\nn = N(); <|n.prepare(); >n.val",
        "assigned in prepare()",
    ),
    ("state = np.zeros(2), {}; torch.from_numpy(state<|[0]>)", "such as state[0]; gymnasium's"),
    ("state = [1.0]; torch.<from_numpy|as_tensor>(state)", "use torch.as_tensor(state)"),
    ("optim.SGD([m.bias<.exp() + 1|>])", "fix: if it is derived anew in each step, pass the"),
    ("y = torch.ones(3); F.cross_entropy(x, y<.unsqueeze(1).float()|.long()>)", "pass y.long()"),
    ("<1 - |~>(x == 0)", "write ~(x == 0)"),
    ("a, b = x == 0, x == 1; a <-|^> b", "use ^"),
    (
        "class D(data.Dataset):\n def __init__(self, n):\n  self.files = [1] * n\n def"
        " __len__(self): return len(self.files)\ndata.DataLoader(D(<0|1>), shuffle=True)",
        "it comes from <string>:3",
    ),
    (
        "y = rand(1, 3, 2, 8, 8); z = y.<squeeze|mean>(2); torch.cat([z, image], 1)",
        "reduce it with mean(2)",
    ),
    ("y = rand(1, 3, 2, 8, 8); torch.cat([y<|.mean(2)>, image], 1)", "as with y.mean(2)"),
    ("F.interpolate(image, size=(<8 / 2|8 // 2>, 4))", "divide with //"),
    ("a = -1.6; torch.<zeros(a|tensor([a]>, requires_grad=True)", "write torch.tensor([...])"),
    ("nn.MaxPool3d(2)(rand(1, 1, <1|2>, 4, 4))", "more depth or frames"),
    (
        "<m.load_state_dict(torch.load(saved(m.state_dict()))|(torch.load(saved(m.state_dict())>,"
        " weights_only=True)<|)>",
        "an option of torch.load",
    ),
    (
        "m.weight.data.fill_(<torch.nan|1>); torch.distributions.Categorical(logits=m(x))",
        "`m.weight` holds nan already",
    ),
    (
        "g = torch.tensor([0, 0, 1]); F.cross_entropy(<x|torch.zeros(2, 2).index_add(0, g, x)>,"
        " g[1:])",
        "`g` sorts the 3 rows into 2 groups",
    ),
    (
        "class Image:\n __module__ = 'PIL.Image'\n def __array__(self, *a, **k): return"
        " np.ones(2)\nmask = Image(); torch.as_tensor(<mask|np.array(mask)>)",
        "pass np.array(mask)",
    ),
    ("y = rand(1, 1).squeeze(<|1>); y[:1]", "squeeze() without an argument"),
    ("nn.Sequential(m, nn.BatchNorm1d(2))(x[:<1|2>].squeeze())", "drop_last=True"),
    ("c = rand(4); torch.cat([x, c<|.expand(3, -1)>], 1)", "write c.expand(3, -1)"),
    ("F.interpolate(rand(1, 1, 8, 8<, 3|>), size=(4, 4))", "an image's colours"),
    ("net = nn.Module(); net.last = m; net.<fc|last>", "its last layer, .last"),
    ("optim.Adam(m.parameters(), lr=<'1', eps='1'|1.0>)", "the same goes for eps"),
    (
        "class Series:\n def __len__(self): return 1\n def __getitem__(self, at): raise"
        " KeyError(at)\n def to_numpy(self): return np.ones(1)\ny = Series();"
        " torch.tensor(y<|.to_numpy()>)",
        "pass y.to_numpy()",
    ),
    ("c = [rand(4)]; torch.cat([x, *<c|[c[0].expand(3, -1)]>], 1)", "write c[0].expand(3, -1)"),
    ("F.pixel_unshuffle(image[..., :<7|8>], 2)", "needs a width that 2 divides"),
    (
        "torch.stft(rand(64, 2)<|.mean(1)>, 16, window=rand(16), center=False,"
        " return_complex=True)",
        "mix it to mono",
    ),
    (
        "import sys, types\nsys.modules['gone'] = gone = types.ModuleType('gone')\ngone.N ="
        " type('N', (), {'__module__': 'gone'}); file = saved(gone.N())\ntry: <del"
        " sys.modules['gone']; |>torch.load(file, weights_only=False)\nfinally:"
        " sys.modules.pop('gone', 0)",
        "in a module named gone",
    ),
    (
        "class D(data.Dataset):\n def __init__(self, n): self.repeat = n\n def __len__(self):"
        " return 3 * self.repeat\ndata.DataLoader(D(<0|1>), shuffle=True)",
        "`dataset.repeat` is 0",
    ),
    (
        "q, pad, w = rand(5, 3, 2), torch.zeros(5, 3), rand(6, 2)\n"
        "F.multi_head_attention_forward(q, q, q, 2, 1, w, None, None, None, False, 0.0, m.weight,"
        " None, key_padding_mask=pad<|.T>)",
        "pass pad.T",
    ),
    (
        "kept = torch.squeeze(torch.nonzero(x[:1, 0])<|, 1>); len(kept)",
        "write squeeze(1) after nonzero()",
    ),
    (
        "import os\nclass D(data.Dataset):\n __len__ = lambda self: 1\n __getitem__ = lambda self,"
        " at: os._exit(1) if data.get_worker_info() else 0\nlist(data.DataLoader(D(),"
        " num_workers=<1|0>))",
        "num_workers=0 avoids",
    ),
    (
        "F.cross_entropy(rand(1, 3, 5, 4)<|.movedim(2, 1)>, torch.zeros(1, 3, 4).long())",
        "movedim(2, 1)",
    ),
    ("mask = <None|[1]>; torch.from_numpy(np.array(mask))", "holds None"),
    (
        "net = nn.ModuleList([m, nn.Linear(2, 2)])\ntorch.autograd.grad(m(x).sum(),"
        " list(net.parameters())<|, materialize_grads=True>)",
        "materialize_grads=True",
    ),
    (
        "row = np.array([1, np.ones(1)], dtype=object); torch.from_numpy(<row|np.hstack(row)>)",
        "a whole ndarray as item 1",
    ),
    (
        "y = nn.Conv2d(3, 2, (8, 1))(image).squeeze(<|2>); nn.BatchNorm1d(2)(y)",
        "squeeze() without an argument",
    ),
    ("act = nn.<Linear|Identity>; act()", "should be another class than Linear"),
    (
        "g = torch.tensor([0, 0, 1]); F.cross_entropy(<torch.zeros(2, 2).index_add(0, g, x)|x>, g)",
        "leave the pooling out",
    ),
    (
        "class N(nn.Module):\n def forward(self, x): return self.gate(x)\nn = N()\nn.gate ="
        " <Pair()|m>\nn(x)",
        "the layer is set at",
    ),
    (
        "pair = np.array([np.ones(2), {}], dtype=object); torch.from_numpy(pair<|[0]>)",
        "different kinds (dict, ndarray)",
    ),
    ("tag = 'a'; x[<tag|{'a': 0}[tag]>] = 1", "index with its number"),
    ("<torch.multinomial(x, 3)|x[torch.randperm(len(x))[:3]]>", "x[torch.randperm(len(x))[:n]]"),
    (
        "torch.distributions.LogNormal(0, 1).log_prob(<-x|x + 1>)",
        "within GreaterThan(lower_bound=0.0)",
    ),
    (
        "net = nn.Sequential(m)\nfor name, part in"
        " <net.named_modules()|list(net.named_modules())>: setattr(net, name + 'a', m)",
        "loop over a list",
    ),
    ("nn.Sequential(m, nn.BatchNorm1d(2))(x<[:, None]|>)", "passes between two layers"),
    (
        "k = rand(5, 5); n = <2|5>; a, b = k[:n, :n], k[-<3|5>:, -<3|5>:]; a + b",
        "if these are batch sizes",
    ),
    ("F.cross_entropy(rand(1, 5), torch.tensor([4])<, rand(3)|>)", "leave them out"),
    ("torch.cat([image<|.flatten(1)>, rand(1, 2)], -1)", "image.flatten(1)"),
    (
        "nn.InstanceNorm1d(2<|, track_running_stats=True>).load_state_dict(dict(running_mean=x[0],"
        " running_var=x[0]))",
        "track_running_stats=True",
    ),
    ("big = torch.zeros(1).expand(2**24 + 1); <big|big[:9]>.quantile(0.5)", "a random sample"),
    ("y = m(x); <y.requires_grad = True|y.retain_grad()>", "call y.retain_grad()"),
    ("name = 'cat'; torch.tensor([<name|0>])", "such as 'cat'"),
    (
        "rows = np.array([[1], [1, 2], [3, 4]], dtype=object);"
        " torch.from_numpy(<rows|np.stack(rows[1:])>)",
        "but row 0 has 1",
    ),
    ("nn.BatchNorm1d(3)(x<|[None]>)", "may have lost its batch"),
    ("y = m(rand(1, 1, 2)).squeeze(<|0>); y[:, 0]", "squeeze(0) or squeeze(1), whichever"),
    ("m.load_state_dict(<{0: x}|m.state_dict()>)", "as in an optimizer's state"),
    (
        "class G(torch.autograd.Function):\n forward = staticmethod(lambda ctx, x: <|setattr(ctx,"
        " 'k', 1) or >x * 1)\n backward = staticmethod(lambda ctx, g: g * ctx.k)\n"
        "G.apply(m.bias).sum().backward()",
        "set ctx.k in forward",
    ),
    ("list(data.DataLoader([1, 2], <batch_sampler|sampler>=[0, 1]))", "pass it as sampler="),
    ("o = optim.SGD(m.parameters()); o.load_state_dict(o<|.state_dict()>)", "pass o.state_dict()"),
    ("y = m(rand(1, 2))<.squeeze()|>; y[:, 0]", "leave that squeeze() out"),
    ("torch.distributions.Bernoulli(<probs|logits>=x + 1)", "each must lie between 0 and 1"),
    ("pair = ({}, [1.0]); torch.tensor(pair<|[1]>)", "such as pair[1]"),
    ("row = [<None|0.0>, 1.0]; torch.tensor(row)", "item 0 of `row` is None"),
    (
        "pics = np.empty(3, object); pics[:] = [np.ones((2, n)) for n in (2, 2, <3|2>)];"
        " torch.from_numpy(<pics|np.stack(pics)>)",
        "item 2 has shape (2, 3)",
    ),
    ("a = rand(3, 1, 4); torch.cat([x, a<|.squeeze(1)>], 1)", "write a.squeeze(1)"),
    ("y = 1 - (<x.__or__(x)|(x.gt(0.5).__or__(x.gt(0.5))).float()>)", "give that .float()"),
    (
        "v = torch.log(<-x|x>)\ntorch.distributions.Normal(v, 1.0)",
        "a step that can give nan is at <string>:1",
    ),
    ("v = x.max(1); v<|.values>.detach()", "write v.values or v.indices"),
    (
        "both = torch.cat([image, image]<|, dim=1>); nn.Conv2d(6, 1, 1)(both)",
        "to join channels, pass dim=1",
    ),
    ("both = torch.cat([x, x]<|, dim=1>); torch.cat([both, x], 1)", "to join features, pass dim=1"),
    ("nn.Conv2d(1, 1, 1)(rand(5, 8, 8).unsqueeze(<0|1>))", "write unsqueeze(1) in place of"),
    ("nn.Conv2d(3, 1, 1)(image[0].unsqueeze(<1|0>))", "write unsqueeze(0) in place of"),
    ("z = rand(6, 4, 1); nn.Conv2d(4, 1, 1)(z<|.unsqueeze(-1)>)", "write z.unsqueeze(-1)"),
    ("w, h = rand(4, 7), rand(4, 7, 5); torch.bmm(w<|.unsqueeze(1)>, h)", "write w.unsqueeze(1)"),
    ("q, h = rand(4, 5), rand(4, 7, 5); h @ q<|.unsqueeze(-1)>", "write q.unsqueeze(-1)"),
    (
        "q, k = rand(3, 9, 4, 6), rand(3, 4, 9, 6); q<|.transpose(1, 2)> @ k.mT",
        "give each .transpose(1, 2)",
    ),
    ("q, k = rand(3, 4, 9, 6), rand(3, 6, 9); q @ k<|.unsqueeze(1)>", "write k.unsqueeze(1)"),
    ("y = rand(3, 9, 4, 6); nn.Linear(24, 2)(y<|.flatten(2)>)", "y.flatten(2)"),
    ("y = rand(3, 9, 38); y.reshape(-1, <40|y.size(-1)>)", "write y.size(-1) in place of 40"),
    ("x / x.norm(dim=1<|, keepdim=True>)", "pass keepdim=True"),
    ("x - x.max(1<|, keepdim=True>).values", "pass keepdim=True"),
    ("x.sum(<|1, >keepdim=True)", "pass dim"),
    ("x * rand(3).unsqueeze(<0|1>)", "the shape (3, 1)"),
    ("n = rand(4); torch.arange(9)[None] - n<|.reshape(-1, 1)>", "a column, with .reshape(-1, 1)"),
    ("s, w = rand(4, 7, 1), rand(4, 7); s<|.squeeze(-1)> * w", "write s.squeeze(-1)"),
    (
        "c, y = rand(1, 1, 4), rand(5, 9, 4); torch.cat([c<|.expand(5, -1, -1)>, y], 1)",
        "c.expand(5, -1, -1)",
    ),
    (
        "c, y = rand(5, 1, 4), rand(5, 4, 9); torch.cat([c, y<|.transpose(1, 2)>], 1)",
        "give it .transpose(1, 2)",
    ),
    ("y = rand(3, 6, 1); torch.cat([x, y<|.squeeze(2)>], 1)", "write y.squeeze(2)"),
    ("y = rand(1, 3, 4); torch.cat([x<|.unsqueeze(0)>, y], 2)", "write x.unsqueeze(0)"),
    ("on, y = x[:, 0].gt(9), torch.zeros(3).long(); F.nll_loss(x[on], y<|[on]>)", "write y[on]"),
    ("F.mse_loss(rand(8, 6, 2)<|[:, -1]>, rand(8, 2))", "take the last step"),
    ("nn.Embedding(2, 2)(m(x)<|.argmax(-1)>)", ".argmax(-1)"),
    ("x[:1].argmax(dim=<0|1>).item()", "works along dimension 0"),
    ("a, b = x.unbind(<|1>)", "the dim of size 2"),
    ("net = nn.Sequential(m); optim.SGD(net<|.parameters()>)", "pass net.parameters()"),
    ("ds = data.TensorDataset(x, x); ds[0]<|[0]>.unsqueeze(0)", "a whole sample"),
    (
        "net = nn.Sequential(nn.Conv2d(3, 1, 1), nn.Flatten(), nn.Linear(64, 5), nn.Linear(<4|5>,"
        " 2)); net(image)",
        "fix: build the layer with in_features=5",
    ),
    ("y = nn.Conv2d(3, 3, 1, <2|1>)(image); image + y", "the same total stride"),
    ("loss = m(x).sum()<.detach().numpy()|>; loss.backward()", "no gradient passes NumPy"),
    ("h = m(x)<.tolist()|>; m(h)", "leave out the .tolist()"),
    ("dec = nn.GRU(2, 2); o<|, _> = dec(x); o.squeeze(0)", "returns a pair"),
    ("F.max_pool2d(<2, image|image, 2>, 2)", "pass the tensor first"),
    (
        "<|torch.from_numpy>(np.ones(2) * np.ones(2).sum()).unsqueeze(0)",
        "convert it with torch.from_numpy",
    ),
    ("x - x.mean<|()>", "write x.mean()"),
    (
        "class N(nn.Module):\n def forward(self, x): <|return >x * 2\nn = N(); x + n(x)",
        "the forward method of N",
    ),
    (
        "class N(nn.Module):\n def forward(self, x): <|return >x, x\nn = N(); a, b = n(x)",
        "the forward method of N",
    ),
    ("a = np.ones(2); torch.max(x, <a[:]|torch.from_numpy(a)>)", "beside a tensor"),
    ("a = np.ones(2); a.mean(<dim|axis>=0)", "NumPy's axis"),
    ("y = m(x)<.argmax(1)|>; y.softmax(0)", "already picked a class"),
    ("nn.Linear(<5, 2|2, 5>)(x)", "give that of its input first"),
    ("at = torch.zeros(3, 1).long(); x.gather(<at, 1|1, at>)", "swap the two: 1, at"),
    ("on = x.gt(0); x.masked_fill(<0.0, on|on, 0.0>)", "swap the two: on, 0.0"),
    (
        "both = torch.<stack|cat>([image, image], dim=1); nn.Conv2d(6, 1, 1)(both)",
        "use torch.cat with dim=1",
    ),
    ("image.<view|permute>(0, 3, 1, 2)", "image.permute(0, 3, 1, 2)"),
    ("image.<permute|transpose>(1, 2)", "use transpose"),
    (
        "y = torch.zeros(1, 8, 8).long();"
        " F.<binary_cross_entropy_with_logits|cross_entropy>(image, y)",
        "use cross_entropy",
    ),
    ("y, out = torch.zeros(3).long(), m(x); F.nll_loss(<y, out|out, y>)", "swap the two: out, y"),
    ("h = rand(1, 3, 5); torch.cat([x, h<|.squeeze(0)>], 1)", "write h.squeeze(0)"),
    ("on = torch.tensor([1.0, 0, 1]); (lambda: x)()[on<|.bool()>]", "index with on.bool()"),
    ("rand(3, 3) <*|@> x", "for a matrix product"),
    ("at = torch.zeros(1, 3, 1).long(); x.gather(1, at<|.squeeze(0)>)", "write at.squeeze(0)"),
    ("mel = rand(9, 4); nn.Conv1d(4, 1, 1)(mel<|.T.unsqueeze(0)>)", "write mel.T.unsqueeze(0)"),
    ("F.layer_norm(x, (2,), rand(<4|2>))", "build the weights with that shape"),
    (
        "big = torch.arange(24.0).view(1, 1, 4, 6); big = F.pad(big, (0, 1)); y, at ="
        " F.max_pool2d(big, 2, return_indices=True)\nF.max_unpool2d(y, at, 2<|,"
        " output_size=big.shape>)",
        "pass output_size=",
    ),
    (
        "y, at = F.max_pool2d(image, 2, return_indices=True); y = nn.Conv2d(3, 3, 3<|,"
        " padding=1>)(y); F.max_unpool2d(y, at, 2)",
        "or pad both",
    ),
    (
        "torch.sparse.mm(torch.sparse_coo_tensor([[0], [<7|1>]], [1.0], (3, 3)), x)",
        "must be below its size",
    ),
    (
        "y = torch.zeros(3, 7).long(); F.cross_entropy(rand(3, 5, <7|6>), y[:, 1:])",
        "one step apart",
    ),
    (
        "y, s = torch.zeros(3, 6).long(), rand(6, 3, 9); F.cross_entropy(s<|.permute(1, 2, 0)>, y)",
        "pass s.permute(1, 2, 0)",
    ),
    ("y, s = torch.zeros(6, 3).long(), rand(3, 9, 6); F.cross_entropy(s, y<|.T>)", "pass y.T"),
    (
        "ids, s = torch.zeros(1, 1).long(), m(x[:1]); torch.cat([ids, s<|.argmax(1, True)>])",
        "holds ids and `s` scores",
    ),
    (
        "f, g = rand(2, 4, 9), rand(2, 4, 1); torch.cat([f, g<|.expand(-1, -1, 9)>], 1)",
        "g.expand(-1, -1, 9)",
    ),
    ("a, b = torch.arange(5), torch.arange(3); a<|.reshape(-1, 1)> * b", "to pair each value"),
    (
        "pe, y = rand(1, 50, 4), rand(3, 7, 4); y + pe[<:y.size(0)|:, :y.size(1)>]",
        "write pe[:, :y.size(1)]",
    ),
    ("n = torch.ones(3).long(); x / n<|[:, None]>", "fix: to apply it"),
    (
        "p = nn.utils.rnn.pack_padded_sequence(rand(2, 5, 3), [5, 4], enforce_sorted=False<|,"
        " batch_first=True>);"
        " nn.GRU(3, 1)(p)",
        "pass batch_first=True there",
    ),
    ("y = rand(3, 4, 9); nn.GRU(4, 1)(y<|.permute(2, 0, 1)>)", "write y.permute(2, 0, 1)"),
    ("n = rand(6); n<|[:, None, None]>.expand(-1, 1, 4)", "write n[:, None, None]"),
    ("torch.stack([x, x<[0]|>])", "numbers of dimensions differ"),
    (
        "at = torch.zeros(1, 8, 8).long(); image.gather(1, at<|.unsqueeze(1)>)",
        "write at.unsqueeze(1)",
    ),
    ("s = x.tril().log(); torch.multinomial(s<|.softmax(-1)>, 1)", "pass s.softmax(-1)"),
    ("x.min(<|1>)[0]", "only along a dimension"),
    (
        "v = rand(3, requires_grad=True); g = torch.autograd.grad(v.exp().sum(), v<|,"
        " create_graph=True>)[0]\ntorch.autograd.grad(g.sum(), v)",
        "give that call create_graph=True",
    ),
    (
        "a = torch.ones(1).expand(2**24); a[:, None]<|.squeeze(1)> * a",
        "broadcast to (16777216, 16777216)",
    ),
    ("torch.cdist(torch.tensor([])<|.reshape(0, 2)>, x)", "is empty"),
    (
        "<nn.L1Loss()(x, x, x)|(nn.L1Loss(reduction='none')(x, x) * x).mean()>",
        "reduction='none', multiply",
    ),
    (
        "class N(nn.Module):\n def forward(self, out, priors, targets): return out\nmy_targets ="
        " -x; N()(x, <|x, >my_targets)",
        "`my_targets` has been taken for priors",
    ),
    ("both = (x, x, x); Pair()(*both<|[:2]>)", "`both` holds 3 values"),
    ("<torch.max(0, x)|x.clamp(min=0)>", "write x.clamp(min=value)"),
    ("<torch.eq(0, x)|0 == x>", "Python's operator"),
    ("x.kthvalue(<5|2>)", "limit k"),
    (
        "w = rand(4); F.embedding(torch.tensor([1]), w<|.unsqueeze(1)>)",
        "single numbers .unsqueeze(1)",
    ),
    ("v = rand(<2|3>, 1); F.gaussian_nll_loss(x, x * 2, v)", "a last size of 1"),
    (
        "<image.trace()|image.diagonal(dim1=-2, dim2=-1).sum(-1)>",
        "image.diagonal(dim1=-2, dim2=-1)",
    ),
    ("k = rand(3, 2, 2); F.conv2d(image, k<|.unsqueeze(0)>)", "pass k.unsqueeze(0)"),
    ("F.multi_margin_loss(x, torch.zeros(3).long(), weight=rand(<3|2>))", "each of the 2 classes"),
    ("s = nn.Parameter(-x); torch.distributions.Normal(0.0, s<|.exp()>)", "it must be positive"),
    (
        "v = rand(1, 1, 4, 5, 5); nn.Conv2d(<1|4>, 1, 1)(v<|.squeeze(1)>)",
        "v.squeeze(1), and build the layer for 4",
    ),
    ("F.group_norm(image, <2|3>)", "one that divides 3"),
    ("nn.Sequential(nn.PReLU()<(x)|>)", "give the layer itself"),
    (
        "class D:\n __len__ = lambda self: 5 - <8|2>\n __getitem__ = lambda self, i: i\n"
        "list(data.DataLoader(D()))",
        "shorten the window",
    ),
    (
        "t = np.array(['2020-01-01'], 'datetime64[D]');"
        " torch.tensor(t<|.astype('datetime64[s]').astype('int64')>)",
        "holds times",
    ),
    ("torch.sparse.mm(torch.eye(<4|3>).to_sparse(), x)", "the same nodes or items"),
    ("n = rand(6, 1, 1); n.<view|expand>(-1, 1, 4)", "write n.expand(-1, 1, 4)"),
    (
        "y = x<|.unsqueeze(1)>; on = torch.zeros(1, 3).bool(); nn.MultiheadAttention(2, 1)(y, y,"
        " y, on)",
        "with unsqueeze(1)",
    ),
    ("v = x.max(1, True); v<|.values>[:, 0]", "write v.values"),
    (
        "F.cross_entropy(rand(3, 5, <9|6>), torch.zeros(3, 6).long())",
        "pad or cut input and labels alike",
    ),
    (
        "scores, labels = rand(2, 4, 3), torch.zeros(2, <7|4>).long()\n"
        "F.cross_entropy(scores.view(-1, 3), labels.view(-1))",
        "4 steps for each sequence and the labels 7",
    ),
    ("labels = rand(<0|3>, 2)\nF.binary_cross_entropy_with_logits(x, labels)", "`labels` is empty"),
    ("F.conv2d(image, rand(<0|1>, 3, 3, 3))", "keep at least one"),
    (
        "from torch.nn.utils import prune\nnet = nn.Sequential(m); prune.identity(m, 'weight')\n"
        "prune.remove(<net|m>, 'weight')",
        "once for each layer",
    ),
    (
        "from torch.nn.utils import prune\n<|prune.identity(m, 'weight'); >m.weight_mask",
        "pruning makes it",
    ),
    (
        "how = dict(n_fft=8, window=torch.hann_window(8), center=<False|True>)\n"
        "torch.istft(torch.stft(rand(32), return_complex=True, **how), **how)",
        "pass center=True",
    ),
    ("text = np.array('1'); torch.from_numpy(text<|.astype(int)>)", "holds text"),
    ("bias = None; x.float().view(-1) @ rand(6, 2)< + bias|>", "`if bias is not None`"),
    ("counts = torch.ones(3).long(); x // counts<|[:, None]>", "write counts[:, None]"),
    ("h = torch.concat([x, x], axis=<0|-1>)\nnn.Linear(4, 1)(h)", "to join features"),
    (
        "i = torch.zeros(3, 3).long(); x.gather(index=i, dim=1)<|[:, :2]> + x",
        "(3, 3) and `x` (3, 2)",
    ),
]

FROM_THE_GRAPH = r"for it$|turned \(|flattened \d|for that view|the map is|as size\(0\), first"


def run(source, side):
    parts = source.replace(">", "<").split("<")
    parts[1::2] = [part.split("|")[side] for part in parts[1::2]]
    names = {**NAMES, "__name__": "program"}
    exec(SETUP, names)
    exec("".join(parts), names)


@pytest.mark.parametrize("way", ["guards", "notes"])
@pytest.mark.parametrize("source, words", CALLS + DATA + VALUES + ARGUMENTS + SHAPES)
def test_advice(source, words, way):
    if re.search(FROM_THE_GRAPH, words) and not SEES_RESULT_SHAPES:
        pytest.skip("this torch does not show what shape a node gave")
    if words in ("*x.shape", "by keyword") and torch.__version__ < "2.13":
        pytest.skip("older torch lets this mistake pass")
    if "jit." in source and not hasattr(torch.jit, "load"):
        pytest.skip("this torch has no TorchScript")
    with safetorch.patch(guards=way == "guards"), pytest.raises(Exception) as caught:
        run(source, 0)
    assert words in safetorch.explain(caught.value)
    run(source, 1)


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize(
    "start, words",
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<html>", "web page"),
        (b"\x80\x04}.", "pickle.load"),
    ],
)
def test_file_that_is_no_checkpoint_is_named(tmp_path, start, words, weights_only):
    (tmp_path / "model.pt").write_bytes(start * 9)
    with pytest.raises(Exception) as caught:
        torch.load(tmp_path / "model.pt", weights_only=weights_only)
    assert words in safetorch.explain(caught.value)
