"""A tiny random Llama, its tokenizer, and data for it."""

import string

import torch
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import offload

LAYERS = 4
WIDTH = 32
LENGTH = 16
VOCABULARY = ["<pad>", "<eos>", *string.printable]


def llama(layers=LAYERS):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=2,
        pad_token_id=0,
        eos_token_id=1,
    )
    return LlamaForCausalLM(config)


def flushing_llama(path):
    """It waits for the drive after its last layer, so that no count depends on how fast the drive is."""
    model = llama()
    ssd = offload.to_ssd(path, min_bytes=0)  # Equal settings share an engine.
    model.model.norm.register_forward_pre_hook(lambda *_: ssd.flush())
    return model


def tokenizer():
    characters = models.BPE({token: index for index, token in enumerate(VOCABULARY)}, merges=[])
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(characters), pad_token="<pad>", eos_token="<eos>"
    )


def rows(count=8):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(2, len(VOCABULARY), (count, LENGTH), generator=generator)
    return [{"input_ids": row, "labels": row} for row in tokens.tolist()]
