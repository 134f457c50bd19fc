"""Architectures of Hugging Face's transformers. Only sizes differ from each config's defaults."""

import torch
import transformers as hf
from zoo_entry import VOCABULARY, Architecture, images, mask, token_labels, tokens

LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LAYERS |= {"intermediate_size": 64}
TEXT = LAYERS | {"vocab_size": VOCABULARY, "pad_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = DECODER | {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
PATCHES = LAYERS | {"image_size": 64, "patch_size": 16}
PAIR = {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 64}.items()
}
WAVES = LAYERS | {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 8}
WAVES |= {"num_conv_pos_embedding_groups": 2, "vocab_size": 32}
IMAGE_TOKEN, END_TOKEN = 5, 6
CAPTIONS = {"text_config": TEXT | {"eos_token_id": END_TOKEN}, "vision_config": PATCHES}


def next_token(rows, length):
    return tokens(rows, length) | {"labels": token_labels(rows, length)}


def sentence_class(rows, length):
    return tokens(rows, length) | {"labels": torch.arange(rows) % 2}


def token_class(rows, length):
    return tokens(rows, length) | {"labels": token_labels(rows, length, 2)}


def span(rows, length):
    starts = torch.arange(rows)
    return tokens(rows, length) | {"start_positions": starts, "end_positions": starts * 4}


def translation(rows, length):
    return tokens(rows, length) | {"labels": token_labels(rows, length // 2 + 3)}


def image_class(rows, _):
    return {"pixel_values": images(rows), "labels": torch.arange(rows) % 2}


def pixel_class(rows, _):
    return {"pixel_values": images(rows), "labels": torch.randint(2, (rows, 64, 64))}


def boxes(rows, length):
    labels = [
        {"class_labels": torch.arange(count) % 2, "boxes": torch.rand(count, 4) * 0.4 + 0.2}
        for count in (1 + (length + row) % 3 for row in range(rows))
    ]
    return {"pixel_values": images(rows), "labels": labels}


def captioned(rows, length):
    batch = tokens(rows, length)
    # CLIP reads a caption's meaning at this token, and without one it reads only the first.
    batch["input_ids"][torch.arange(rows), batch["attention_mask"].sum(1) - 1] = END_TOKEN
    return batch | {"pixel_values": images(rows), "return_loss": True}


def illustrated(rows, length):
    batch = next_token(rows, length + 16)
    batch["input_ids"][:, 1:17] = IMAGE_TOKEN
    return batch | {"pixel_values": images(rows)}


def waves(rows, length):
    heard = mask(rows, length * 2).repeat_interleave(400, 1)
    return {"input_values": torch.randn(heard.shape) * heard, "attention_mask": heard}


def transcribed(rows, length):
    return waves(rows, length) | {"labels": token_labels(rows, length // 2 + 3, 32)}


def spectrogram(rows, length):
    return {"input_features": torch.randn(rows, 80, 60), "labels": token_labels(rows, length)}


def entry(name, task, batch, **sizes):
    def build():
        kind = getattr(hf, name)
        return kind(kind.config_class(**sizes))

    return Architecture(name, "transformers", task, build, batch)


def language_model(name, task="language model", **sizes):
    return entry(name, task, next_token, **sizes)


RESNET = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [1] * 4}
ARCHITECTURES = [
    entry("BertForQuestionAnswering", "text", span, **TEXT),
    entry("BertForMaskedLM", "text", next_token, **TEXT),
    entry("RobertaForTokenClassification", "text", token_class, **TEXT),
    entry("AlbertForSequenceClassification", "text", sentence_class, **TEXT, embedding_size=16),
    entry(
        "DebertaV2ForSequenceClassification", "text", sentence_class, **TEXT, pooler_hidden_size=32
    ),
    entry("ElectraForPreTraining", "text", token_class, **TEXT, embedding_size=16),
    entry("MPNetForMaskedLM", "text", next_token, **TEXT),
    entry("ModernBertForMaskedLM", "text", next_token, **TEXT),
    entry(
        "T5ForConditionalGeneration",
        "translation",
        translation,
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=2,
        decoder_start_token_id=0,
    ),
    entry(
        "BartForConditionalGeneration", "translation", translation, **PAIR, vocab_size=VOCABULARY
    ),
    language_model("GPT2LMHeadModel", vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4),
    language_model("GPTNeoXForCausalLM", **TEXT),
    language_model("OPTForCausalLM", **TEXT, ffn_dim=64, word_embed_proj_dim=32),
    language_model("BloomForCausalLM", vocab_size=VOCABULARY, hidden_size=32, n_head=4),
    language_model("FalconForCausalLM", **TEXT),
    language_model("LlamaForCausalLM", **DECODER),
    entry("Qwen2ForSequenceClassification", "text", sentence_class, **DECODER),
    language_model("MistralForCausalLM", **DECODER),
    language_model("Phi3ForCausalLM", **DECODER),
    language_model("Gemma2ForCausalLM", **DECODER, head_dim=8),
    language_model("Gemma3ForCausalLM", **DECODER, head_dim=8),
    language_model("MixtralForCausalLM", "mixture of experts", **DECODER),
    language_model("Qwen3MoeForCausalLM", "mixture of experts", **EXPERTS, num_experts=8),
    language_model(
        "DeepseekV3ForCausalLM",
        "mixture of experts",
        **EXPERTS | {"num_key_value_heads": 4, "first_k_dense_replace": 1},
        n_routed_experts=16,
        kv_lora_rank=16,
        q_lora_rank=16,
        qk_rope_head_dim=8,
        qk_nope_head_dim=8,
        v_head_dim=8,
    ),
    language_model(
        "GptOssForCausalLM", "mixture of experts", **DECODER, head_dim=8, num_local_experts=8
    ),
    language_model("MambaForCausalLM", "state space", **TEXT),
    language_model(
        "Mamba2ForCausalLM", "state space", **TEXT, num_heads=8, head_dim=8, state_size=8
    ),
    language_model(
        "Qwen3NextForCausalLM",
        "state space",
        **EXPERTS | {"num_hidden_layers": 4, "head_dim": 16, "num_experts": 8},
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        shared_expert_intermediate_size=16,
    ),
    entry("ViTForImageClassification", "images", image_class, **PATCHES),
    entry("Dinov2ForImageClassification", "images", image_class, **PATCHES),
    entry("ConvNextForImageClassification", "images", image_class, hidden_sizes=[8, 8, 16, 16]),
    entry(
        "SwinForImageClassification",
        "images",
        image_class,
        image_size=64,
        embed_dim=12,
        depths=[2, 2],
        num_heads=[3, 6],
    ),
    entry(
        "SegformerForSemanticSegmentation",
        "segmentation",
        pixel_class,
        hidden_sizes=[8, 16, 20, 32],
        decoder_hidden_size=16,
    ),
    entry(
        "DetrForObjectDetection",
        "detection",
        boxes,
        **PAIR,
        num_queries=10,
        backbone_config={"model_type": "resnet", "out_features": ["stage4"], **RESNET},
    ),
    entry("CLIPModel", "vision and language", captioned, **CAPTIONS),
    entry("SiglipModel", "vision and language", captioned, **CAPTIONS),
    entry(
        "LlavaForConditionalGeneration",
        "vision and language",
        illustrated,
        text_config={"model_type": "llama", **DECODER},
        vision_config={"model_type": "clip_vision_model", **PATCHES},
        image_token_index=IMAGE_TOKEN,
    ),
    entry("Wav2Vec2ForCTC", "speech", transcribed, **WAVES),
    entry(
        "WhisperForConditionalGeneration",
        "speech",
        spectrogram,
        **PAIR | {"vocab_size": VOCABULARY, "max_source_positions": 30},
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
    ),
    entry(
        "ASTForAudioClassification",
        "speech",
        lambda rows, _: {
            "input_values": torch.randn(rows, 64, 32),
            "labels": torch.arange(rows) % 2,
        },
        **LAYERS | {"max_length": 64, "num_mel_bins": 32},
    ),
]
