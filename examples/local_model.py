"""Serves a small model on loopback, with no account: SmolLM2-Instruct under llama.cpp.

The first start fetches llama.cpp from conda-forge, unless `llama-server` is on the PATH, and the
model from Hugging Face. 135M is enough to see a conversation work, and too small to answer well.
1.7B calls tools, and is a download of 3.4 GB.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from keylane.local.files import cache_folder, cache_lock

TEMPLATE = Path(__file__).with_suffix(".jinja")  # the model's own leaves tools out


def find_server() -> Path:
    if found := shutil.which("llama-server"):
        return Path(found)
    prefix = cache_folder() / "llama.cpp"
    if not (complete := prefix / ".complete").exists():
        print(f"Fetching llama.cpp from conda-forge into {prefix}", file=sys.stderr)
        installer = [sys.executable, "-m", "keylane.local.conda"]
        subprocess.run([*installer, "llama.cpp * cpu*", prefix], check=True)
        complete.touch()
    return prefix / "bin/llama-server"


def find_weights(size: str) -> Path:
    weights = cache_folder() / f"smollm2-{size.lower()}-instruct.gguf"
    if not weights.exists():
        from huggingface_hub import snapshot_download

        model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
        source = snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
        convert(Path(source), partial := weights.with_suffix(".partial"))
        partial.rename(weights)
    return weights


def convert(source: Path, target: Path) -> None:
    """Write the publisher's weights as GGUF. llama.cpp's own converter would need PyTorch."""
    import gguf
    import ml_dtypes  # noqa: F401 (gives NumPy the bfloat16 that the weights are in)
    from safetensors.numpy import load_file

    config = json.loads((source / "config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(source / "model.safetensors").items():
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows of a head, where these weights pair its halves.
            halves = tensor.reshape(count, 2, -1, tensor.shape[1])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        precision = "float32" if tensor.ndim == 1 else "float16"
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), tensor.astype(precision))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["135M", "1.7B"], default="135M")
    parser.add_argument("--port", default="8080")
    parser.add_argument("--context", default="4096", help="the context window, in tokens")
    parser.add_argument("--threads", default="2")
    options = parser.parse_args()
    with cache_lock(cache_folder()):
        server, weights = find_server(), find_weights(options.size)
    print(f"KEYLANE_PROVIDER_LOCAL_BASE_URL=http://127.0.0.1:{options.port}/v1", flush=True)
    arguments = ["--model", weights, "--host", "127.0.0.1", "--port", options.port]
    arguments += ["--ctx-size", options.context, "--threads", options.threads, "--parallel", "1"]
    if options.size == "135M":  # it tends to repeat a sentence until its context is full
        arguments += ["--dry-multiplier", "0.8", "--dry-allowed-length", "5"]
    else:
        arguments += ["--jinja", "--chat-template-file", TEMPLATE]
    os.execv(server, [server, *arguments])


if __name__ == "__main__":
    main()
