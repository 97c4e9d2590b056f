"""Download a SmolLM2 model and store it as llama.cpp reads it, without PyTorch: to_gguf.py REPOSITORY FILE"""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import numpy
import safetensors
from huggingface_hub import snapshot_download


def describe(writer, config):
    for add, key in (
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ):
        add(config[key])


def add_tokenizer(writer, source):
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    by_id = {number: token for token, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(by_id)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[number] for number in range(len(by_id))])
    writer.add_token_types(kinds)
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer)


def add_weights(writer, source, config):
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    # Rotary embedding pairs row i of a head with row i + half here, and with its neighbour in llama.cpp.
    paired = numpy.arange(head_size).reshape(2, -1).T.ravel()
    kinds = gguf.GGMLQuantizationType
    for key, stored in sorted(safetensors.deserialize((source / "model.safetensors").read_bytes())):
        data = numpy.frombuffer(stored["data"], numpy.uint8)
        weights = gguf.dequantize(data, kinds[stored["dtype"]]).reshape(stored["shape"])
        name = names.get_name(key.removesuffix(".weight"))
        if name.endswith(("attn_q", "attn_k")):
            weights = weights.reshape(-1, head_size, weights.shape[1])[:, paired].reshape(weights.shape)
        kind = kinds.Q8_0 if weights.ndim > 1 else kinds.F32
        writer.add_tensor(f"{name}.weight", gguf.quantize(weights, kind), raw_dtype=kind)


def main(repository, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        source = Path(scratch)
        snapshot_download(
            repository,
            local_dir=source,
            allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"],
        )
        config = json.loads((source / "config.json").read_bytes())
        writer = gguf.GGUFWriter(source / target.name, "llama")
        describe(writer, config)
        add_tokenizer(writer, source)
        add_weights(writer, source, config)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        (source / target.name).rename(target)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
