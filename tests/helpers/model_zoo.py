"""Tiny classifiers, each named after the edge case that it covers.

`MODEL_ZOO[name]()` seeds the global generator and returns a model and a batch of `ZOO_BATCH_SIZE` inputs.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from tests.helpers.models import FunctionModel

ZOO_BATCH_SIZE = 5
MODEL_ZOO = {}
UNBATCHED_ZOO_MODELS = set()  # the models that need the per-sample fallback of the Fisher pass


def _register(name, is_batched=True):
    """Return a decorator that adds a seeded version of a builder to `MODEL_ZOO` under `name`."""

    def register_builder(build):
        def build_seeded():
            torch.manual_seed(0)
            model, inputs = build()
            for key, tensor in [*model.named_parameters(), *model.named_buffers()]:
                # Default ones and zeros would mask errors. Spectral norm's u and v must stay unit vectors.
                if tensor.is_floating_point() and tensor.ndim == 1 and not key.endswith(("_u", "_v")):
                    tensor.data.add_(0.3 * torch.rand_like(tensor))
            return model, inputs

        MODEL_ZOO[name] = build_seeded
        if not is_batched:
            UNBATCHED_ZOO_MODELS.add(name)
        return build

    return register_builder


def _make_parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def build_pooled_classifier(*layers, width):
    """Return `layers`, global average pooling, and a linear head from `width` channels to 3 classes."""
    return nn.Sequential(*layers, FunctionModel(lambda _, x: x.flatten(2).mean(2)), nn.Linear(width, 3))


def _make_images(channels=3, size=8):
    return torch.randn(ZOO_BATCH_SIZE, channels, size, size + 1)


def _make_padded_text(length=7):
    mask = torch.arange(length) < torch.tensor([length, 3, 5, 2, 4])[:, None]
    return torch.randint(1, 11, (ZOO_BATCH_SIZE, length)) * mask, mask


@_register("mlp")
def _build_mlp():
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Dropout(), nn.Linear(6, 3))
    return model, torch.randn(ZOO_BATCH_SIZE, 4)


@_register("one_logit")
def _build_one_logit():
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1), nn.Flatten(0))
    return model, torch.randn(ZOO_BATCH_SIZE, 4)


@_register("resnet_in_place")
def _build_resnet_in_place():
    def run_block(model, x):
        out = model.norm(model.conv(x))
        out += x
        return F.relu(out, inplace=True)

    residual = FunctionModel(
        run_block, conv=nn.Conv2d(6, 6, 3, padding=1, bias=False), norm=nn.BatchNorm2d(6)
    )
    stem = nn.Conv2d(3, 6, 5, 2, 2), nn.BatchNorm2d(6), nn.ReLU(inplace=True)
    model = build_pooled_classifier(
        *stem, residual, nn.Conv2d(6, 40, 1, 2), nn.Conv2d(40, 48, 3, padding=1), width=48
    )
    return model, _make_images()


@_register("vgg_with_view")
def _build_vgg_with_view():
    features = nn.Sequential(
        nn.Conv2d(3, 5, 3, padding=1), nn.ReLU(True), nn.MaxPool2d(2), nn.Conv2d(5, 4, 3)
    )
    head = nn.Sequential(nn.Linear(16, 5), nn.BatchNorm1d(5), nn.ReLU(True), nn.Linear(5, 3))
    model = FunctionModel(
        lambda model, x: model.head(model.features(x).view(len(x), -1)), features=features, head=head
    )
    return model, _make_images()


@_register("wide_convolutions")
def _build_wide_convolutions():
    layers = nn.Conv2d(64, 64, 3, padding=2, dilation=2), nn.ReLU(), nn.Conv2d(64, 64, (3, 2), (2, 1), 1)
    return build_pooled_classifier(*layers, width=64), _make_images(64, 7)


@_register("depthwise_and_grouped")
def _build_depthwise_and_grouped():
    depthwise = nn.Conv2d(4, 8, 3, groups=4, padding=1, padding_mode="reflect")
    grouped = nn.Conv2d(8, 6, (2, 3), groups=2, padding="same", dilation=(1, 2))
    return build_pooled_classifier(depthwise, nn.SiLU(), grouped, nn.PReLU(6), width=6), _make_images(4)


@_register("wide_depthwise_kernels")
def _build_wide_depthwise_kernels():
    layers = nn.Conv2d(3, 3, 5, 2, 2, groups=3), nn.Mish(), nn.Conv2d(3, 3, (2, 4), 1, 3, (1, 2), groups=3)
    return build_pooled_classifier(*layers, width=3), _make_images()


@_register("conv1d")
def _build_conv1d():
    layers = nn.Conv1d(2, 6, 3, stride=2), nn.BatchNorm1d(6), nn.GELU(), nn.Conv1d(6, 4, 2, padding="valid")
    return build_pooled_classifier(*layers, width=4), torch.randn(ZOO_BATCH_SIZE, 2, 17)


@_register("conv3d")
def _build_conv3d():
    layers = nn.Conv3d(2, 5, 2, padding=1), nn.BatchNorm3d(5), nn.ReLU(), nn.Conv3d(5, 4, 3, stride=2)
    return build_pooled_classifier(*layers, width=4), torch.randn(ZOO_BATCH_SIZE, 2, 4, 5, 4)


@_register("norms")
def _build_norms():
    layers = (
        *(
            nn.Conv2d(3, 4, 3),
            nn.GroupNorm(2, 4),
            nn.ReLU(True),
            nn.InstanceNorm2d(4, affine=True),
            nn.Tanh(),
        ),
        *(nn.LayerNorm([6, 7]), nn.ReLU(True), nn.RMSNorm(7), nn.LayerNorm(7, bias=False), nn.Tanh()),
    )
    return build_pooled_classifier(*layers, width=4), _make_images()


@_register("frames_folded_into_batch")
def _build_frames_folded_into_batch():
    def forward(model, x):
        return model.frames(x.flatten(0, 1)).view(len(x), -1, 3).mean(1)

    model = FunctionModel(forward, frames=build_pooled_classifier(nn.Conv2d(1, 4, 3), nn.ReLU(), width=4))
    return model, torch.randn(ZOO_BATCH_SIZE, 2, 1, 5, 5)


def _build_encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 12, **options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=options.get("batch_first", False))


@_register("vit_with_class_token")
def _build_vit_with_class_token():
    def forward(model, x):
        x = torch.cat([model.token.expand(len(x), -1, -1), model.patch(x).flatten(2).mT], 1)
        x += model.position
        return model.head(model.encoder(x)[:, 0])

    attributes = {
        "token": _make_parameter(1, 1, 8),
        "position": _make_parameter(1, 5, 8),
        "patch": nn.Conv2d(3, 8, 4, 4),
    }
    model = FunctionModel(
        forward, **attributes, encoder=_build_encoder(batch_first=True, norm_first=True), head=nn.Linear(8, 3)
    )
    return model, _make_images()


@_register("transformer_with_padding")
def _build_transformer_with_padding():
    def forward(model, input_ids, attention_mask):
        x = model.words(input_ids) + model.positions(
            torch.arange(input_ids.shape[1], device=input_ids.device)
        )
        x = model.encoder(x, src_key_padding_mask=~attention_mask) * attention_mask[..., None]
        return model.head(x.sum(1) / attention_mask.sum(1, keepdim=True))

    attributes = {"words": nn.Embedding(11, 8, padding_idx=0), "positions": nn.Embedding(20, 8)}
    ids, mask = _make_padded_text()
    model = FunctionModel(
        forward, **attributes, encoder=_build_encoder(batch_first=True), head=nn.Linear(8, 3)
    )
    return model, {"input_ids": ids, "attention_mask": mask}


@_register("time_first_as_long_as_the_batch")
def _build_time_first_as_long_as_the_batch():
    model = FunctionModel(
        lambda model, x: model.head(model.encoder(x.view(len(x), ZOO_BATCH_SIZE, 8).transpose(0, 1)).mean(0)),
        encoder=_build_encoder(),
        head=nn.Linear(8, 2),
    )
    return model, torch.randn(ZOO_BATCH_SIZE, ZOO_BATCH_SIZE * 8)


@_register("view_after_attention")
def _build_view_after_attention():
    def forward(model, x):
        sequence = x.transpose(0, 1)
        attended = model.attention(sequence, sequence, sequence, need_weights=False)[0]
        return model.head(attended.view(len(sequence), -1).mean(0).view(len(x), 8))

    model = FunctionModel(forward, attention=nn.MultiheadAttention(8, 2), head=nn.Linear(8, 3))
    return model, torch.randn(ZOO_BATCH_SIZE, 4, 8)


@_register("layer_without_gradient")
def _build_layer_without_gradient():
    def forward(model, x):
        return model.head(model.body(x).tanh() + model.gate(x).sign())

    attributes = {"body": nn.Linear(4, 6), "gate": nn.Linear(4, 6), "head": nn.Linear(6, 3)}
    return FunctionModel(forward, **attributes), torch.randn(ZOO_BATCH_SIZE, 4)


@_register("cross_attention")
def _build_cross_attention():
    def forward(model, x):
        return model.head(model.attention(model.query.repeat(len(x), 1, 1), x, x)[0].flatten(1))

    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    model = FunctionModel(forward, query=_make_parameter(2, 8), attention=attention, head=nn.Linear(16, 3))
    return model, torch.randn(ZOO_BATCH_SIZE, 4, 8)


@_register("lstm")
def _build_lstm():
    rnn = nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, dropout=0.5)
    model = FunctionModel(
        lambda model, x: model.head(model.rnn(model.words(x))[0][:, -1]),
        words=nn.Embedding(11, 4),
        rnn=rnn,
        head=nn.Linear(10, 3),
    )
    return model, _make_padded_text()[0]


@_register("lstm_from_and_to_a_cell_state")
def _build_lstm_from_and_to_a_cell_state():
    def forward(model, x):
        start = model.output.repeat(1, len(x), 1), model.cell(x[:, 0])[None]
        outputs, (last, cell) = model.rnn(x.transpose(0, 1), start)
        return model.head(torch.cat([outputs.relu().mean(0), last[0], cell[0]], 1))

    attributes = {"rnn": nn.LSTM(3, 4), "output": _make_parameter(1, 1, 4), "cell": nn.Linear(3, 4)}
    return FunctionModel(forward, **attributes, head=nn.Linear(12, 3)), torch.randn(ZOO_BATCH_SIZE, 6, 3)


@_register("gru_and_rnn")
def _build_gru_and_rnn():
    def forward(model, x):
        states, _ = model.gru(x.transpose(0, 1), model.start.repeat(1, len(x), 1))
        return model.head(model.rnn(states)[1][-1])

    attributes = {"gru": nn.GRU(3, 4), "rnn": nn.RNN(4, 5, bias=False), "start": _make_parameter(1, 1, 4)}
    return FunctionModel(forward, **attributes, head=nn.Linear(5, 3)), torch.randn(ZOO_BATCH_SIZE, 6, 3)


@_register("packed_lstm", is_batched=False)
def _build_packed_lstm():
    def forward(model, ids, lengths):
        packed = pack_padded_sequence(model.words(ids), lengths.cpu(), batch_first=True, enforce_sorted=False)
        return model.head(model.rnn(packed)[1][0][-1])

    ids, mask = _make_padded_text()
    model = FunctionModel(forward, words=nn.Embedding(11, 4), rnn=nn.LSTM(4, 5), head=nn.Linear(5, 3))
    return model, (ids, mask.sum(1))


@_register("embedding_bags")
def _build_embedding_bags():
    bags = nn.ModuleList(nn.EmbeddingBag(11, 4, mode=mode, padding_idx=0) for mode in ("sum", "mean", "max"))
    model = FunctionModel(
        lambda model, x: model.head(torch.cat([bag(x) for bag in model.bags], 1)),
        bags=bags,
        head=nn.Linear(12, 3),
    )
    return model, _make_padded_text()[0]


@_register("sparse_bag_with_offsets", is_batched=False)
def _build_sparse_bag_with_offsets():
    def forward(model, ids):
        lengths = (ids > 0).sum(1)
        return model.head(model.bag(ids[ids > 0], lengths.cumsum(0) - lengths))

    model = FunctionModel(forward, bag=nn.EmbeddingBag(11, 4, sparse=True), head=nn.Linear(4, 3))
    return model, _make_padded_text()[0]


@_register("category_columns")
def _build_category_columns():
    def forward(model, numbers, codes):
        return model.head(
            torch.cat([numbers, *(table(codes[:, i]) for i, table in enumerate(model.tables))], 1).tanh()
        )

    tables = nn.ModuleList([nn.Embedding(4, 2), nn.Embedding(4, 3)])
    model = FunctionModel(forward, tables=tables, head=nn.Linear(8, 3))
    return model, (torch.randn(ZOO_BATCH_SIZE, 3), torch.randint(4, (ZOO_BATCH_SIZE, 2)))


@_register("lora_on_frozen_backbone")
def _build_lora_on_frozen_backbone():
    def forward(model, x):
        return model.head((model.base(x) + x @ model.down.T @ model.up.T).relu())

    base = nn.Linear(4, 6).requires_grad_(False)
    model = FunctionModel(
        forward, base=base, down=_make_parameter(2, 4), up=_make_parameter(6, 2), head=nn.Linear(6, 3)
    )
    return model, torch.randn(ZOO_BATCH_SIZE, 4)


@_register("bare_parameters")
def _build_bare_parameters():
    def forward(model, x):
        return (
            torch.addmm(model.offset, (model.scale * x - model.center).tanh(), model.matrix)
        ) / model.temperature.exp()

    attributes = {
        "scale": _make_parameter(4),
        "center": _make_parameter(1, 4),
        "matrix": _make_parameter(4, 3),
        "offset": _make_parameter(3),
    }
    return FunctionModel(forward, **attributes, temperature=_make_parameter()), torch.randn(ZOO_BATCH_SIZE, 4)


@_register("einsum", is_batched=False)
def _build_einsum():
    def forward(model, x):
        return torch.einsum("nchw,ck->nk", model.up(model.conv(x)).tanh(), model.matrix) / 50

    model = FunctionModel(
        forward, conv=nn.Conv2d(3, 2, 3), up=nn.ConvTranspose2d(2, 4, 2), matrix=_make_parameter(4, 3)
    )
    return model, _make_images()


@_register("transposed_convolutions")
def _build_transposed_convolutions():
    up = nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), nn.Tanh(), nn.ConvTranspose2d(6, 2, 2)
    model = build_pooled_classifier(
        nn.Conv2d(3, 4, 3, 2), nn.ReLU(), *up, nn.Upsample(scale_factor=2), width=2
    )
    return model, _make_images()


@_register("hard_activations")
def _build_hard_activations():
    gate = FunctionModel(
        lambda model, x: x * model.gate(x.mean((2, 3), True)),
        gate=nn.Sequential(nn.Conv2d(4, 4, 1), nn.Hardsigmoid(True)),
    )
    return build_pooled_classifier(nn.Conv2d(3, 4, 3), nn.Hardswish(True), gate, width=4), 3 * _make_images()


@_register("learnt_attention_bias_and_grouped_queries")
def _build_learnt_attention_bias_and_grouped_queries():
    def forward(model, x):
        x = model.project(x).unflatten(2, (4, 2)).transpose(1, 2)
        x = x + F.scaled_dot_product_attention(
            x, x[:, :2], x[:, 2:], model.bias[:, model.offsets], enable_gqa=True
        )
        x = x + F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.3)
        return model.head(F.scaled_dot_product_attention(model.query, x, x).flatten(1))

    model = FunctionModel(
        forward,
        project=nn.Linear(3, 8),
        bias=_make_parameter(4, 6),
        query=_make_parameter(1, 4, 1, 2),
        head=nn.Linear(8, 3),
    )
    model.register_buffer("offsets", (torch.arange(6) - torch.arange(6)[:, None]).abs())
    return model, torch.randn(ZOO_BATCH_SIZE, 6, 3)


@_register("tied_reused_and_unused")
def _build_tied_reused_and_unused():
    def forward(model, ids):
        return model.head(model.reused(model.reused(model.words(ids)).tanh()).mean(1))

    model = FunctionModel(
        forward,
        words=nn.Embedding(11, 4),
        reused=nn.Linear(4, 4),
        head=nn.Linear(4, 11),
        unused=nn.Linear(2, 2),
    )
    model.head.weight = model.words.weight
    return model, _make_padded_text()[0]


@_register("reused_convolution")
def _build_reused_convolution():
    conv = nn.Conv2d(3, 3, 3)
    return build_pooled_classifier(conv, nn.Tanh(), conv, width=3), _make_images()


@_register("parametrised")
def _build_parametrised():
    first = parametrizations.weight_norm(nn.Conv2d(3, 4, 3))
    second = nn.Conv2d(4, 4, 1)
    model = build_pooled_classifier(first, nn.ReLU(), parametrizations.spectral_norm(second), width=4)
    prune.l1_unstructured(model[-1], "weight", 0.3)
    return model, _make_images()


@_register("two_inputs")
def _build_two_inputs():
    def forward(model, image, table):
        return model.head(torch.cat([model.image(image), model.table(table)], 1).tanh())

    attributes = {
        "image": build_pooled_classifier(nn.Conv2d(3, 4, 3), width=4),
        "table": nn.Linear(2, 2),
        "head": nn.Linear(5, 3),
    }
    return FunctionModel(forward, **attributes), (_make_images(), torch.randn(ZOO_BATCH_SIZE, 2))


@_register("rows_sorted_inside", is_batched=False)
def _build_rows_sorted_inside():
    def forward(model, x):
        order = x[:, 0].argsort()
        return model.head(model.body(x[order]).tanh()[order.argsort()])

    return FunctionModel(forward, body=nn.Linear(4, 4), head=nn.Linear(4, 2)), torch.randn(ZOO_BATCH_SIZE, 4)


@_register("mixture_of_experts", is_batched=False)
def _build_mixture_of_experts():
    def forward(model, x):
        logits = x.new_zeros(len(x), 3)
        is_left = x[:, 0] > 0
        logits[is_left] = model.left(x[is_left])
        logits[~is_left] = model.right(x[~is_left])
        return logits

    return FunctionModel(forward, left=nn.Linear(4, 3), right=nn.Linear(4, 3)), torch.randn(ZOO_BATCH_SIZE, 4)


@_register("checkpointed")
def _build_checkpointed():
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    model = FunctionModel(
        lambda model, x: model.head(checkpoint(model.block, x, use_reentrant=False)),
        block=block,
        head=nn.Linear(4, 3),
    )
    return model, torch.randn(ZOO_BATCH_SIZE, 4)


class Cube(torch.autograd.Function):
    """Computes x³, and has no second derivative."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


@_register("no_second_derivative", is_batched=False)
def _build_no_second_derivative():
    model = nn.Sequential(nn.Linear(4, 4), FunctionModel(lambda _, x: x + Cube.apply(x)), nn.Linear(4, 3))
    return model, torch.randn(ZOO_BATCH_SIZE, 4)


def _build_hugging_face_case(architecture, inputs, **config):
    import transformers

    config = getattr(transformers, f"{architecture}Config")(num_labels=3, initializer_range=0.3, **config)
    task = "Image" if "pixel_values" in inputs else "Sequence"
    return getattr(transformers, f"{architecture}For{task}Classification")(config), inputs


def _make_tokenizer_output():
    ids, mask = _make_padded_text()
    return {"input_ids": ids, "attention_mask": mask.long()}


_TRANSFORMER_SIZES = {
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 12,
}


@_register("hugging_face_vit")
def _build_hugging_face_vit():
    return _build_hugging_face_case(
        "ViT",
        {"pixel_values": torch.randn(ZOO_BATCH_SIZE, 3, 8, 8)},
        image_size=8,
        patch_size=4,
        **_TRANSFORMER_SIZES,
    )


@_register("hugging_face_resnet")
def _build_hugging_face_resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]}
    return _build_hugging_face_case("ResNet", {"pixel_values": _make_images(3, 16)}, **sizes)


@_register("hugging_face_distilbert")
def _build_hugging_face_distilbert():
    sizes = {"dim": 8, "n_layers": 2, "n_heads": 2, "hidden_dim": 12, "max_position_embeddings": 20}
    return _build_hugging_face_case("DistilBert", _make_tokenizer_output(), vocab_size=11, **sizes)


@_register("hugging_face_swin")
def _build_hugging_face_swin():
    sizes = {"embed_dim": 4, "depths": [2, 1], "num_heads": [2, 2], "window_size": 2, "patch_size": 2}
    return _build_hugging_face_case(
        "Swin", {"pixel_values": torch.randn(ZOO_BATCH_SIZE, 3, 8, 8)}, image_size=8, **sizes
    )


@_register("hugging_face_t5")
def _build_hugging_face_t5():
    inputs = _make_tokenizer_output()
    inputs["input_ids"] = (inputs["input_ids"] + 2 * inputs["attention_mask"]).index_fill(
        1, torch.tensor(1), 1
    )
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2}
    return _build_hugging_face_case("T5", inputs, vocab_size=13, decoder_start_token_id=0, **sizes)


@_register("peft_lora_bert")
def _build_peft_lora_bert():
    import peft

    model, inputs = _build_hugging_face_case(
        "Bert", _make_tokenizer_output(), vocab_size=11, max_position_embeddings=20, **_TRANSFORMER_SIZES
    )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False))
    return model, inputs
