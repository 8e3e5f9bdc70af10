"""Small random models of each family, made by transformers."""

import torch
import transformers

import tokenizer as tokenizing
from model import ACTIVATIONS

SIZE = {"vocab_size": 704, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
SIZE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama2": transformers.LlamaConfig(**SIZE | {"num_key_value_heads": 4}),
    "llama3": transformers.LlamaConfig(**SIZE, rope_parameters=LLAMA3 | {"original_max_position_embeddings": 64}),
    "mistral": transformers.MistralConfig(**SIZE, sliding_window=None),
    "qwen2": transformers.Qwen2Config(**SIZE, tie_word_embeddings=True),
    "qwen3": transformers.Qwen3Config(**SIZE, head_dim=16, rope_parameters={"rope_type": "default", "rope_theta": 1e6}),
    **{name: transformers.Qwen3Config(**SIZE, head_dim=16, hidden_act=name) for name in ACTIVATIONS},
}


def random_reference(family, folder, data):
    torch.manual_seed(0)
    reference = transformers.AutoModelForCausalLM.from_config(FAMILIES[family]).eval()
    for parameter in reference.parameters():  # gains and biases too, or a mistake in them would not show
        parameter.data += 0.2 * torch.randn_like(parameter)
    reference.save_pretrained(folder, max_shard_size="100KB")
    tokenizing.load_tokenizer(data).save(folder)
    return reference
