"""Attention through a library. Its stand-ins here take the arguments that the real ones document."""

import sys
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from formwork.engine.gpu.libraries import attention, choice
from formwork.engine.gpu.libraries.choice import LIBRARIES, choose_library
from formwork.engine.gpu.runner import TritonRunner
from formwork.engine.models.decoder import PagedDecoder
from formwork.engine.models.layers import AttentionLayer
from tests.engine.devices import INTERPRETED, KERNEL_DEVICE, NEEDS_KERNELS
from tests.engine.gpu.models import OPTIONS
from tests.engine.gpu.test_attention import dense
from tests.engine.models import tiny
from tests.engine.models.caches import Caches

pytestmark = NEEDS_KERNELS

LAYERS = [
    AttentionLayer(0, 4, 2, 64, 64, scale=0.1, window=None, softcap=None, sinks=None),
    AttentionLayer(1, 8, 2, 128, 128, scale=0.2, window=40, softcap=1.5, sinks=None),
]


def paged(query, keys, values, row_starts, tables, lengths, scale, keys_to_the_left, softcap):
    window = keys_to_the_left + 1 if keys_to_the_left >= 0 else None
    layer = AttentionLayer(0, query.shape[1], *keys.shape[2:], keys.shape[3], scale, window, softcap, None)
    outputs = [
        dense(
            layer,
            query[start:end].cpu(),
            *(each[table].flatten(0, 1)[:length].cpu() for each in (keys, values)),
        )
        for (start, end), table, length in zip(
            pairwise(row_starts.tolist()), tables, lengths.tolist(), strict=True
        )
    ]
    return torch.cat(outputs).to(query)


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    *,
    cache_seqlens,
    page_table,
    cu_seqlens_q,
    max_seqlen_q,
    softmax_scale,
    causal,
    window_size,
    softcap,
):
    assert cache_seqlens.dtype == page_table.dtype == cu_seqlens_q.dtype == torch.int32
    assert causal and max_seqlen_q == cu_seqlens_q.diff().max()
    return paged(
        q, k_cache, v_cache, cu_seqlens_q, page_table, cache_seqlens, softmax_scale, window_size[0], softcap
    )


class BatchPrefillWithPagedKVCacheWrapper:
    def __init__(self, float_workspace_buffer, kv_layout):
        assert kv_layout == "NHD"

    def plan(self, qo_indptr, indptr, indices, last_page_len, heads, kv_heads, dim, page_size, **settings):
        assert qo_indptr.dtype == indptr.dtype == indices.dtype == last_page_len.dtype == torch.int32
        assert settings["causal"] and last_page_len.min() >= 1
        self.shapes = (heads, dim), (page_size, kv_heads, dim), settings["q_data_type"]
        self.pages = (
            qo_indptr,
            indices.split(indptr.diff().tolist()),
            (indptr.diff() - 1) * page_size + last_page_len,
        )
        self.settings = settings["sm_scale"], settings["window_left"], settings["logits_soft_cap"]

    def run(self, q, paged_kv_cache):
        assert (q.shape[1:], paged_kv_cache[0].shape[1:], q.dtype) == self.shapes
        return paged(q, *paged_kv_cache, *self.pages, *self.settings)


@pytest.fixture
def install(monkeypatch):
    def install(module, **replaced):
        names = {
            each.__name__: each for each in (flash_attn_with_kvcache, BatchPrefillWithPagedKVCacheWrapper)
        }
        stand_in = SimpleNamespace(__spec__=ModuleSpec(module, None), **names | replaced)
        monkeypatch.setitem(sys.modules, module, stand_in)

    for library in LIBRARIES:
        monkeypatch.setitem(sys.modules, library.module, None)
    return install


def chosen():
    return choose_library(LAYERS, torch.float16, KERNEL_DEVICE)


@pytest.mark.parametrize("library", LIBRARIES)
def test_an_installed_library_is_chosen(install, library):
    assert chosen() is None
    install(library.module)
    assert isinstance(chosen(), library)


@pytest.mark.parametrize(
    ("fault", "warning"), [({"window_size": (40, 0)}, "% off"), ({"unknown": 1}, "it failed (TypeError")]
)
def test_one_that_goes_wrong_gives_way_to_the_next(install, caplog, fault, warning):
    def faulty(*states, **settings):
        return flash_attn_with_kvcache(*states, **settings | (fault if settings["softcap"] else {}))

    install("flash_attn_interface", flash_attn_with_kvcache=faulty)
    install("flashinfer")
    assert chosen().name == "FlashInfer"
    assert "FlashAttention 3 is installed, but is not used" in caplog.text and warning in caplog.text


def test_only_passes_with_a_long_prompt_go_to_the_library(install, monkeypatch):
    calls = []

    def noted(query, *states, **settings):
        calls.append(len(query))
        return flash_attn_with_kvcache(query, *states, **settings)

    install("flash_attn_interface", flash_attn_with_kvcache=noted)
    monkeypatch.setattr(attention, "LONG_PROMPT_TOKENS", 4)
    model = tiny.tiny_model("mistral", num_hidden_layers=1, head_dim=64, sliding_window=2)
    tokens = tiny.random_tokens(22)
    expected = tiny.reference_logits(model, tokens)
    decoder = PagedDecoder(model.to(KERNEL_DEVICE))
    runner = TritonRunner(decoder, OPTIONS, library=LIBRARIES[0](torch.float32, KERNEL_DEVICE))
    sequence = Caches(runner).sequence(tokens)
    logits = torch.cat([tiny.run(runner, sequence.next(count)) for count in (16, 1, 4, 1)])
    torch.testing.assert_close(logits.cpu(), expected, rtol=0, atol=5e-4)
    assert calls == [16, 4]


if not INTERPRETED:

    @pytest.mark.parametrize("library", LIBRARIES)
    def test_the_real_library_passes_the_start_up_check(library, monkeypatch):
        pytest.importorskip(library.module)
        monkeypatch.setattr(choice, "LIBRARIES", (library,))
        assert isinstance(chosen(), library)
