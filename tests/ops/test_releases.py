"""Recipes fit the operators of both vLLM 0.18.1 and 0.35.0."""

import pytest
import torch

from buildkit.measure.catalogue import Catalogue
from buildkit.probes.ops import ops_case


def merge(out, out_lse, a, a_lse, b, b_lse, *later):
    share = torch.stack([a_lse, b_lse]).softmax(0).mT[..., None]
    out.copy_(a * share[0] + b * share[1])


def top_experts(weights, chosen, sources, gates, renormalize, bias, *later):
    weights[:], chosen[:] = gates.softmax(-1).topk(weights.shape[1])


MERGE = "Tensor! out, Tensor!? out_lse, Tensor a, Tensor a_lse, Tensor b, Tensor b_lse"
TOPK = "Tensor! weights, Tensor! chosen, Tensor! sources, Tensor gates, bool renormalize, Tensor? bias"


@pytest.mark.parametrize(
    ("name", "kernel", "arguments"),
    [
        ("_C::merge_attn_states", merge, MERGE),
        ("_C::merge_attn_states", merge, f"{MERGE}, int!? with_context, Tensor? scale=None"),
        ("_moe_C::topk_softmax", top_experts, TOPK),
        ("_moe_C::topk_softmax", top_experts, f"{TOPK}, Tensor? is_padding"),
    ],
)
def test_a_recipe_fills_the_arguments_that_a_release_added(name, kernel, arguments):
    catalogue, own_name = Catalogue(), f"{kernel.__name__}_{arguments.count(',')}"
    library = torch.library.Library("releases", "FRAGMENT")
    library.define(f"{own_name}({arguments}) -> ()")
    library.impl(own_name, kernel, "CPU")
    spec = catalogue.recipe(catalogue.entries[name]) | {
        "operator": f"releases::{own_name}",
        "dtype": "float32",
    }
    # A case turns gradients off for the whole process.
    with torch.no_grad():
        case = ops_case.Case(spec | {"sizes": catalogue.sizes("CPU", {"tokens": 8})}, torch.device("cpu"))
        scope = case.place("contiguous")
        assert case.mismatch(scope, scope["run"]()) == ""
