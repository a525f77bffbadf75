# /// script
# dependencies = ["gguf", "huggingface-hub", "numpy"]
# ///
"""Fetch SmolLM2-135M-Instruct and write it as a Q8_0 GGUF, without PyTorch: `uv run to_gguf.py OUT.gguf`."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Q8 = gguf.GGMLQuantizationType.Q8_0


def add_shape(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(float(config["rope_theta"]))
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_tokenizer(writer, tokenizer, chat_template):
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(ids))])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat_template)


def read_weights(path):
    """NumPy has no bfloat16, so the safetensors library cannot hand these over without PyTorch."""
    blob = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(blob[:8].tobytes(), "little")
    index = json.loads(blob[8:start].tobytes())
    index.pop("__metadata__", None)
    for key, info in index.items():
        assert info["dtype"] == "BF16", info
        low, high = info["data_offsets"]
        bits = np.asarray(blob[start + low : start + high]).view(np.uint16).astype(np.uint32) << 16
        yield key, bits.view(np.float32).reshape(info["shape"])


def add_weights(writer, path, config):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, weights in read_weights(path):
        if "q_proj" in key or "k_proj" in key:
            # llama.cpp rotates adjacent rows, where Hugging Face rotates the two halves of a head.
            heads = config["num_attention_heads" if "q_proj" in key else "num_key_value_heads"]
            weights = weights[np.arange(len(weights)).reshape(heads, 2, -1).transpose(0, 2, 1).ravel()]
        name = names.get_name(key, try_suffixes=(".weight",))
        if weights.ndim == 1:
            writer.add_tensor(name, weights)
        else:
            writer.add_tensor(name, gguf.quantize(weights, Q8), raw_dtype=Q8)


def main(out):
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    config, tokenizer, chat = (
        json.loads((source / f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "tokenizer_config")
    )
    unfinished = out.with_suffix(".part")
    out.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(unfinished, "llama")
    add_shape(writer, config)
    add_tokenizer(writer, tokenizer, chat["chat_template"])
    add_weights(writer, source / "model.safetensors", config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(out)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
