"""A seeded generator of kernels, each with right rewrites and wrong mutants. A float64 reference tells them apart."""

import random
from typing import NamedTuple

import torch

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
SMALL = [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8]


class Way(NamedTuple):
    """How a kernel does its arithmetic. Only the last three make it another function."""

    wide: torch.dtype = torch.float32
    # Whether it rounds a step in between to the input's type, sums in lanes, and multiplies by inverses.
    rounds: bool = False
    lanes: int = 1
    inverts: bool = False
    summed: float = 1.0
    factor: float = 1.0
    truncates: bool = False

    def sum(self, x):
        x = x[..., : max(1, round(x.shape[-1] * self.summed))]
        return sum(part.sum(-1, keepdim=True) for part in x.chunk(self.lanes, -1))

    def divide(self, x, y):
        return x * (1 / y) if self.inverts else x / y

    def step(self, x, like):
        return x.to(like.dtype).to(self.wide) if self.rounds else x


def rms_norm(way, x, y, raw):
    return way.step(way.divide(x, (way.sum(x * x) / x.shape[-1] + 1e-5).sqrt()), raw) * y[:1]


def layer_norm(way, x, y, raw):
    centred = x - way.sum(x) / x.shape[-1]
    return (
        way.step(way.divide(centred, (way.sum(centred * centred) / x.shape[-1] + 1e-5).sqrt()), raw) + y[:1]
    )


def silu_and_mul(way, x, y, raw):
    return way.step(way.divide(x, 1 + (-x).exp()), raw) * y


def softmax(way, x, y, raw):
    powers = way.step((x - x.amax(-1, keepdim=True)).exp(), raw)
    return way.divide(powers, way.sum(powers))


def masked_logits(way, x, y, raw):
    is_masked = x < -5000
    return torch.where(is_masked, x, way.step(way.divide(x, torch.tensor(11.3, dtype=x.dtype)), raw) + y)


def rotary(way, x, y, raw):
    return way.step(x * y.cos(), raw) + way.step(x.roll(x.shape[-1] // 2, -1) * y.sin(), raw)


def gemm(way, x, y, raw):
    weights = torch.stack([y[0].roll(7 * column) for column in range(48)])
    return way.sum(x[:, None] * weights)[..., 0] / 16


def state_update(way, x, y, raw):
    return way.step(x * 0.875, raw) + way.divide(y, torch.tensor(3, dtype=y.dtype))


def quantise(way, x, y, raw):
    return way.divide(x, x.abs().amax(-1, keepdim=True).clamp(min=1e-3) / 127)


KERNELS = [rms_norm, layer_norm, silu_and_mul, softmax, masked_logits, rotary, gemm, state_update, quantise]
# Each changes a result in place.
SLIPS = {
    "the last column is left out": lambda r, before: r[:, -1].copy_(before[:, -1]),
    "the last row is left out": lambda r, before: r[-1].copy_(before[-1]),
    "every row is the first": lambda r, before: r.copy_(r[:1].clone()),
    "the columns are off by one": lambda r, before: r.copy_(r.roll(1, -1)),
    "small values are zero": lambda r, before: r.masked_fill_(r.abs() < r.abs().amax() / 100, 0),
    "one value is another": lambda r, before: r[0, 3:4].copy_(r[0, 3:4] * 3 + 1),
    "small values are 12345": lambda r, before: r.masked_fill_(r.abs() < 1000, 12345),
    "all is zero": lambda r, before: r.zero_(),
}


class Case:
    def __init__(self, seed, *, is_wrong):
        self.chance = chance = random.Random(f"{seed} {is_wrong}")
        self.kernel, dtype = chance.choice(KERNELS), chance.choice(FLOATS)
        self.dtype = chance.choice(SMALL) if self.kernel is quantise else dtype
        self.shape = chance.choice([1, 3, 16]), chance.choice([64, 200, 1024, 4096])
        self.data = chance.choice(["plain", "outliers", "padding", "masks"])
        self.x, self.y = self._inputs(dtype, torch.Generator().manual_seed(seed))
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        self.a = Way(wide, rounds=chance.random() < 0.5)
        self.b = Way(
            chance.choice([wide, torch.float64]),
            chance.random() < 0.5,
            chance.choice([1, 4, 32]),
            chance.random() < 0.5,
        )
        self.slip = ""
        if is_wrong and chance.random() < 0.5:
            self.slip = chance.choice(list(SLIPS))
        elif is_wrong:
            changes = [
                {"summed": 0.9375},
                {"summed": 0.5},
                {"factor": 1.03},
                {"factor": 0.95},
                {"truncates": True},
            ]
            self.b = self.b._replace(**chance.choice(changes))

    def __str__(self):
        return f"{self.kernel.__name__} {self.dtype} {self.shape} {self.data}: {self.slip} {self.b} against {self.a}"

    def _inputs(self, dtype, generator):
        x, y = (torch.randn(self.shape, generator=generator, dtype=torch.float64) for _ in range(2))
        if self.data == "outliers":
            x[:, 5] = 8000 if self.kernel in (state_update, masked_logits, rotary) else 60
        elif self.data == "padding":
            x[self.shape[0] // 2 + 1 :], x[:, -self.shape[1] // 4 :] = 0, 0
        elif self.data == "masks" and self.kernel in (softmax, masked_logits):
            x[:, self.chance.choice([8, 40]) :] = self.chance.choice([torch.finfo(dtype).min, -1e4])
        return x.to(dtype), y.to(dtype)

    def exact(self, way, x, y):
        result = self.kernel(way, x.to(way.wide), y.to(way.wide), x)
        return torch.where(result < -5000, result, result * way.factor)

    def empty(self):
        return torch.zeros(self.exact(self.a, self.x, self.y).shape).to(self.dtype)

    def op(self, way, slip=""):
        def run(out, x, y):
            result = self.exact(way, x, y)
            if self.dtype == torch.int8:
                result = (result.trunc() if way.truncates else result.round()).clamp(-127, 127)
            if slip:
                SLIPS[slip](result, out.to(result.dtype))
            out.copy_(result)

        return run

    def truth(self):
        """`right` if B is about as near the reference as A, `wrong` if it is plainly off, and else None."""
        reference = self.exact(Way(torch.float64), self.x, self.y)
        results = []
        for run in (self.op(self.a), self.op(self.b, self.slip)):
            run(out := self.empty(), self.x, self.y)
            results.append(out.double())
        counts = (reference > -5000) & (reference != 0)
        if not counts.any():
            return None
        scale = reference.abs() + reference[counts].abs().median()
        a, b = (((each - reference) / scale)[counts].nan_to_num(9, 9, 9) for each in results)
        step = 1 / 32 if self.dtype == torch.int8 else torch.finfo(self.dtype).eps
        if not self.slip and self.b[-3:] == self.a[-3:]:
            return "right" if b.abs().max() <= 4 * max(a.abs().max(), step) else None
        bias = (results[1] - reference)[counts].mul(reference[counts].sign()).div(scale[counts]).sum() / (
            reference.abs() / scale
        )[counts].sum()
        is_biased = (
            abs(bias) > 0.025
            and counts.sum() >= 2000 * step * 8
            and (self.dtype != torch.float8_e5m2 or abs(bias) > 0.07)
        )
        return "wrong" if b.abs().max() > max(0.25, 6 * a.abs().max()) or is_biased else None
