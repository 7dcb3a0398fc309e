import jax
import numpy as np
import pytest

import transformer
from tests import tiny
from tests.tiny import strict_ranks  # noqa: F401

pytestmark = pytest.mark.peers


def torch_weights(torch, params):
    """Our parameters under `torch.nn.Transformer`'s names, as differentiable views."""
    weights = {}

    def add(name, part):
        weights[f"{name}.weight"] = part["scale"] if "scale" in part else part["weight"].T
        weights[f"{name}.bias"] = part["bias"]

    for side in ("encoder", "decoder"):
        if "output_norm" in params[side]:
            add(f"{side}.norm", params[side]["output_norm"])
        for number, layer in params[side]["layers"].items():
            prefix = f"{side}.layers.{number}"
            add(f"{prefix}.linear1", layer["mlp"]["up"])
            add(f"{prefix}.linear2", layer["mlp"]["down"])
            sublayers = [name for name in ("attention", "cross", "mlp") if name in layer]
            for place, name in enumerate(sublayers, 1):
                add(f"{prefix}.norm{place}", layer[f"{name}_norm"])
            for ours, theirs in zip(sublayers[:-1], ["self_attn", "multihead_attn"], strict=False):
                add(f"{prefix}.{theirs}.out_proj", layer[ours]["output"])
                parts = [layer[ours][name] for name in ("query", "key", "value")]
                joined = f"{prefix}.{theirs}.in_proj"
                weights[f"{joined}_weight"] = torch.cat([part["weight"].T for part in parts])
                weights[f"{joined}_bias"] = torch.cat([part["bias"] for part in parts])
    return weights


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("position", ["before", "after"])
def test_logits_and_gradients_equal_torch_s(position):
    torch = pytest.importorskip("torch")
    config = tiny.config(norm_position=position, encoder_layers=2, decoder_layers=2)
    params, batch = tiny.params(config), tiny.batch([(4,), (7,)], [(6,), (3,)])
    real = batch["target_segments"] != 0

    peer = torch.nn.Transformer(
        16, 4, 2, 2, 24, dropout=0, batch_first=True, norm_first=position == "before"
    )
    if position == "after":
        # PyTorch ends each stack with a norm that the paper's model does not have.
        peer.encoder.norm = peer.decoder.norm = None
    leaves = jax.tree.map(lambda x: torch.tensor(x, requires_grad=True), params)
    table, given = leaves["embedding"]["weight"], jax.tree.map(torch.tensor, batch)
    angles = torch.arange(7)[:, None] / 10_000 ** (torch.arange(0, 16, 2) / 16)
    waves = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
    hidden = torch.func.functional_call(
        peer,
        torch_weights(torch, leaves),
        (4 * table[given["source_tokens"]] + waves, 4 * table[given["target_tokens"]] + waves[:6]),
        {
            "tgt_mask": torch.ones(6, 6, dtype=torch.bool).triu(1),
            "src_key_padding_mask": given["source_segments"] == 0,
            "memory_key_padding_mask": given["source_segments"] == 0,
        },
        strict=True,
    )
    logits = (hidden @ table.T)[torch.tensor(real)]
    labels = torch.tensor(batch["labels"][real]).long()
    loss = torch.nn.functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=0.1)
    loss.backward()

    ours = jax.value_and_grad(lambda p: transformer.loss(p, config, batch, smoothing=0.1)[0])
    theirs = loss.item(), jax.tree.map(lambda leaf: leaf.grad.numpy(), leaves)
    tiny.assert_close(jax.jit(ours)(params), theirs, 1e-4)
    our_logits = np.asarray(tiny.logits(params, config, batch))[real]
    tiny.assert_close(our_logits, logits.detach().numpy(), 1e-4)
