"""A small open model from Hugging Face, served on loopback by llama.cpp."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PORT = 8642  # fixed, as a request's URL is part of its recording
URL = f"http://127.0.0.1:{PORT}/v1"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tool-sandbox", "models")


@contextmanager
def served(model: str = SMALL_MODEL) -> Iterator[None]:
    """`model` is a .gguf file, a repository that has one, or a repository of the SmolLM2 family."""
    if not (program := shutil.which("llama-server")):
        sys.exit(
            "llama-server is not on the PATH. Install llama.cpp (`brew install llama.cpp`, or "
            "`conda install -c conda-forge llama.cpp`), or set OPENAI_BASE_URL and OPENAI_MODEL."
        )
    try:
        socket.create_server(("127.0.0.1", PORT)).close()
    except OSError:
        sys.exit(f"Port {PORT} is in use. Stop what listens there.")
    command = [program, "--model", _weights(model), "--port", PORT, "--host", "127.0.0.1"]
    command += ["--jinja", "--ctx-size", 4096, "--parallel", 1]
    if "smollm2" in model.lower():
        command += ["--chat-template-file", Path(__file__).with_name("chat.jinja")]
    CACHE.mkdir(parents=True, exist_ok=True)
    with (
        (CACHE / "server.log").open("w") as log,
        subprocess.Popen([*map(str, command)], stdout=log, stderr=log) as server,
    ):
        try:
            while not _is_ready():
                if server.poll() is not None:
                    sys.exit(f"llama-server could not load {model}. See {log.name}.")
                time.sleep(0.2)
            yield
        finally:
            server.terminate()


def _is_ready() -> bool:
    with suppress(OSError), build_opener(ProxyHandler({})).open(f"{URL}/models", timeout=5):
        return True
    return False


def _weights(model: str) -> Path:
    converted = CACHE / f"{model.replace('/', '--')}.gguf"
    if model.endswith(".gguf") or converted.exists():
        return Path(model) if model.endswith(".gguf") else converted
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "model.safetensors", "*[qQ]8_0.gguf"]
    folder = Path(snapshot_download(model, allow_patterns=wanted))
    if ready := next(folder.glob("*.gguf"), None):
        return ready
    if "smollm2" not in model.lower():
        sys.exit(
            f"{model} has no Q8_0 .gguf file. Name a repository that has one, or a local file."
        )
    CACHE.mkdir(parents=True, exist_ok=True)
    _convert(folder, draft := converted.with_suffix(".partial"))
    return draft.replace(converted)


def _convert(folder: Path, target: Path) -> None:
    """Write a SmolLM2 model as 8-bit GGUF. llama.cpp's own converter would need PyTorch."""
    import gguf
    import numpy as np
    from safetensors import deserialize

    config = json.loads((folder / "config.json").read_bytes())
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.CONTROL if token in special else kinds.NORMAL for token in tokens]
    )
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in deserialize((folder / "model.safetensors").read_bytes()):
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16  # from bfloat16
        weights = bits.view(np.float32).reshape(tensor["shape"])
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates pairs, not halves
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2)
            weights = weights.reshape(tensor["shape"])
        kind = gguf.GGMLQuantizationType["Q8_0" if weights.ndim == 2 else "F32"]
        name = names.get_name(name, try_suffixes=[".weight"])
        writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
