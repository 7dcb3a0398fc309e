"""Times beam search beside Hugging Face's `generate`, on the paper's base shape.

Both sides have random weights and make the same number of tokens for each sentence.
"""

import argparse
import functools
import json
import os
from typing import Any

import numpy as np
from training import alternate

BEAMS, START, END = 4, 1, 2


def compare(
    sentences: int, length: int, width: int, layers: int, vocabulary: int
) -> dict[str, Any]:
    """Output tokens a second on each side, in the precision that our inference picks."""
    import jax
    import torch
    from transformers import BartConfig, BartForConditionalGeneration

    import transformer
    from transformer.models import encoder_decoder
    from transformer.ops.precision import resolve

    precision = resolve("auto", training=False)
    depth = {"encoder_layers": layers, "decoder_layers": layers, "vocab_size": vocabulary}
    config = transformer.ModelConfig(
        width=width, norm_position="after", precision=precision, **depth
    )
    params = transformer.init(config, jax.random.key(0))
    sources = np.random.default_rng(0).integers(3, vocabulary, (sentences, length))

    @jax.jit
    def search(params: Any, sources: jax.Array) -> Any:
        def step(state: Any, tokens: jax.Array) -> Any:
            logits, state = encoder_decoder.step(params, config, state, tokens)
            return logits.at[..., END].add(-1e4), state  # So that no sentence ends early.

        state = encoder_decoder.start(params, config, sources, sources * 0 + 1, length, BEAMS)
        limits = np.full(sentences, length)
        options = {"length": length, "start_id": START, "end_id": END, "beams": BEAMS}
        return transformer.beam_search(step, encoder_decoder.reorder, state, limits, **options)

    def ours(batches: int) -> tuple[float, float]:
        found = [jax.device_get(search(params, sources)) for _ in range(batches)]
        return sum(int((x.lengths + 1).sum()) for x in found), 0.0

    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"attention_heads": 8, "ffn_dim": 4 * width}
    sizes = {f"{side}_{name}": x for name, x in sizes.items() for side in ("encoder", "decoder")}
    peer = BartForConditionalGeneration(
        BartConfig(d_model=width, activation_function="relu", **depth, **sizes)
    )
    peer = peer.to(device, getattr(torch, precision)).eval()
    inputs = torch.from_numpy(sources).to(device)
    generate = functools.partial(
        peer.generate, inputs, num_beams=BEAMS, min_new_tokens=length, max_new_tokens=length
    )

    def theirs(batches: int) -> tuple[float, float]:
        return sum(generate()[:, 1:].cpu().numel() for _ in range(batches)), 0.0

    setting = {"sentences": sentences, "length": length, "beams": BEAMS, "precision": precision}
    return setting | alternate({"ours": ours, "hugging_face": theirs}, steps=2, rounds=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {
        "sentences": 128,
        "length": 32,
        "width": 512,
        "layers": 6,
        "vocabulary": 37_000,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    print(json.dumps(compare(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()
