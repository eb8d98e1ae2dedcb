"""Small models of well-known architectures, without dropout. Each gives a loss and logits."""

import pytest
import torch
from torch import nn

_LAYERS = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 16, padding_idx=0)
        self.lstm = nn.LSTM(16, 16, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(32, 50)

    def forward(self, input_ids, labels):
        logits = self.head(self.lstm(self.embedding(input_ids))[0])
        return {"loss": nn.functional.cross_entropy(logits.mT, labels), "logits": logits}


def words(time=12):
    return torch.randint(50, (3, time))


def text():
    mask = (torch.arange(12) < torch.tensor([[12], [7], [9]])).long()
    return {
        "input_ids": words(),
        "attention_mask": mask,
        "labels": words().masked_fill(mask == 0, -100),
    }


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(5, (4,))}


def speech():
    return {"input_features": torch.randn(3, 8, 32), "labels": words(6)}


_TEXT = {
    "vocab_size": 50,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_WHISPER = {
    f"{side}_{key}": number
    for side in ("encoder", "decoder")
    for key, number in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
_EFFICIENT = {
    "width_coefficient": 1.0,
    "depth_coefficient": 1.0,
    "hidden_dim": 1280,
    "in_channels": [32, 16, 24],
    "out_channels": [16, 24, 40],
    "kernel_sizes": [3, 3, 5],
    "strides": [1, 2, 2],
    "expand_ratios": [1, 6, 6],
    "num_block_repeats": [1, 2, 1],
    "dropout_rate": 0.0,
    "drop_connect_rate": 0.0,
}
# fmt: off
_FROM_TRANSFORMERS = {
    "bert": ("BertForMaskedLM", text, _TEXT | _LAYERS | _NO_DROPOUT),
    "gpt2": ("GPT2LMHeadModel", text,
             _TEXT | _LAYERS | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
    "llama": ("LlamaForCausalLM", text, _TEXT | _LAYERS | {"num_key_value_heads": 1}),
    "t5": ("T5ForConditionalGeneration", text,
           _TEXT | {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2,
                    "dropout_rate": 0.0, "decoder_start_token_id": 0}),
    "whisper": ("WhisperForConditionalGeneration", speech,
                _TEXT | _WHISPER | {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 16,
                                    "decoder_start_token_id": 1}),
    "vit": ("ViTForImageClassification", images,
            _LAYERS | {"image_size": 32, "patch_size": 8, "num_labels": 5}),
    "resnet": ("ResNetForImageClassification", images,
               {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2], "num_labels": 5}),
    "convnext": ("ConvNextForImageClassification", images,
                 {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 5,
                  "layer_scale_init_value": 0.5}),
    "efficientnet": ("EfficientNetForImageClassification", images, _EFFICIENT | {"num_labels": 5}),
}
# fmt: on
NAMES = [*_FROM_TRANSFORMERS, "tagger"]


def model_and_inputs(name, place="cpu"):
    if name == "tagger":
        model, inputs = Tagger(), {"input_ids": words(), "labels": words()}
    else:
        kind, make_inputs, options = _FROM_TRANSFORMERS[name]
        kind = getattr(pytest.importorskip("transformers"), kind)
        model, inputs = kind(kind.config_class(**options)), make_inputs()
    return model.to(place), {key: x.to(place) for key, x in inputs.items()}
