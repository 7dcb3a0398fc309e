"""What the compiler is given for an accelerator, and how much memory it plans. Nothing runs."""

import re

import jax
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import transformer
from tests import tiny
from tests.own_attention import LearnedBias, everywhere, sliding_window
from transformer import sharding
from transformer.data.packing import Side
from transformer.decoding.beam import Rules
from transformer.tasks.translation import scheduling
from transformer.training import step

pytestmark = pytest.mark.lowering

# The calls that one attention layer makes, forward and backward.
CALLS = {
    "cuda": [r"@__cudnn\$fmha\w*Softmax\(", r"@__cudnn\$fmha\w*SoftmaxBackward\("],
    "tpu": [rf'kernel_name = "splash_mha_{part}' for part in ("fwd", "dq", "dkv")],
}


def trace_step(config, rows, length):
    optimizer = transformer.make_optimizer(transformer.OptimizerConfig(), config, 100)
    state = jax.eval_shape(
        lambda key: transformer.train_state(transformer.init(config, key), config, optimizer),
        jax.random.key(0),
    )
    batch = tiny.batch([(5, 9)] * rows, [(7, 3)] * rows, (length, length))
    if config.family == "decoder":
        batch = {"tokens": batch["target_tokens"], "labels": batch["labels"]}
    # A new function each time, because the mocked platform is no part of JAX's cache key.
    return jax.jit(lambda *inputs: step.update(*inputs)).trace(state, batch)


@pytest.fixture(params=CALLS)
def platform(request, monkeypatch):
    monkeypatch.setattr(sharding, "platform", lambda: request.param.replace("cuda", "gpu"))
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    return request.param


def lower(platform, **changes):
    config = tiny.config(width=256, dropout=0.1, precision="bfloat16", **changes)
    return trace_step(config, 8, 384).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize("family", ["encoder_decoder", "decoder"])
def test_the_training_step_holds_the_fused_kernel(platform, family, devices):
    split = min(devices, 2)
    with jax.set_mesh(sharding.make_mesh(split, split, jax.devices()[:devices])):
        text = lower(platform, family=family)
    assert all(re.search(call, text) for call in CALLS[platform])
    assert not re.search(r"x[24]x384x384xf32", text), "Some layer computes its scores unfused."
    if platform == "cuda":
        assert ("fmhaScaleBias" in text) == (family != "decoder"), "Plain causal needs no matrix."
    if devices > 1:
        assert "tensor<2x384x2x64xbf16>" in text, "Each device takes its own rows and heads."


@pytest.mark.parametrize("own", [sliding_window, LearnedBias()])
def test_a_fused_kernel_never_replaces_a_user_s_attention(platform, own):
    calls = []

    def plain(queries, keys, values, mask):
        calls.append(queries.shape)
        return transformer.attention(queries, keys, values, mask, kernel="xla")

    fused = {"cuda": "cudnn", "tpu": "splash"}[platform]
    text = lower(platform, kernel=fused, **everywhere(plain) | {"encoder_attention": own})
    assert len(calls) == 2
    # The window may hand its matrix to cuDNN, which then applies it as a bias.
    uses_kernel = platform == "cuda" and own is sliding_window
    assert any(re.search(call, text) for call in CALLS[platform]) == uses_kernel
    assert ("fmhaScaleBiasSoftmax" in text) == uses_kernel


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_a_search_on_narrow_weights_multiplies_them_in_bfloat16(platform, precision):
    config = tiny.config(precision=precision)
    params = transformer.narrow_weights(tiny.params(config), config)
    source = Side(tiny.tokens(0, 2, 8), tiny.segments([(8,), (3,)], 8))
    search = jax.jit(lambda *x: scheduling._search.__wrapped__(*x, 1.0, rules=Rules(1, 2)))
    text = search.trace(params, config, source).lower(lowering_platforms=(platform,)).as_text()
    products = re.findall(
        r"dot_general .* : \(tensor<\d+x\d+x(\w+)>, tensor<\d+x\d+x(\w+)>\)", text
    )
    assert {pair for pair in products if "x" not in pair[0]} == {("bf16", "bf16")}


def temporary_bytes(config, rows, length):
    return trace_step(config, rows, length).lower().compile().memory_analysis().temp_size_in_bytes


def test_the_training_step_s_memory_grows_linearly_with_length():
    sizes = [temporary_bytes(tiny.config(), 1, length) for length in (1024, 8192)]
    assert 4 < sizes[1] / sizes[0] < 8.8


def test_the_loss_never_holds_the_whole_batch_s_logits():
    rows, length, vocab = 16, 128, 32_000
    used = temporary_bytes(tiny.config(family="decoder", vocab_size=vocab), rows, length)
    assert used < rows * length * vocab * 4 / 4
