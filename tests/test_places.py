"""Tokens, heads and windows in whatever order a model keeps them, against that order worked out by hand."""

import pytest
import timm
import torch
from hook_cases import Block
from references import assert_close, pictures, plain_hook, row, seeded
from torch import nn
from torch.nn import functional

import hookrun

IN_WINDOWS = torch.arange(16).view(2, 2, 2, 2).permute(0, 2, 1, 3).flatten().tolist()
BY_COLUMN = torch.arange(16).view(4, 4).T.flatten().tolist()
# How the sequence is made from the class token, two registers and the patches; then where the first and the last lie.
LAYOUTS = {
    "usual": (lambda c, r, p: [c, r, p], 0, range(3, 19)),
    "class last": (lambda c, r, p: [p, c], 16, range(16)),
    "class in the middle": (lambda c, r, p: [p[:, :8], c, p[:, 8:]], 8, [*range(8), *range(9, 17)]),
    "registers last": (lambda c, r, p: [c, p, r], 0, range(1, 17)),
    "registers first": (lambda c, r, p: [r, c, p], 2, range(3, 19)),
    "by column": (lambda c, r, p: [c, p[:, BY_COLUMN]], 0, [1 + BY_COLUMN.index(cell) for cell in range(16)]),
    "in windows": (lambda c, r, p: [c, p[:, IN_WINDOWS]], 0, [1 + IN_WINDOWS.index(cell) for cell in range(16)]),
}


class Attention(nn.Module):
    """Four heads of two features. `gain` scales each head's result, as an edit does."""

    def __init__(self, layout="bhqk"):
        super().__init__()
        self.layout, self.qkv, self.out, self.gain = layout, nn.Linear(8, 24), nn.Linear(8, 8), torch.ones(4, 1)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 2)).unbind(2)
        if self.layout == "bgrqk":
            weights = torch.einsum("bqgrd,bkgd->bgrqk", q.unflatten(2, (2, 2)), k[:, :, :2]).softmax(-1)
            heads = torch.einsum("bgrqk,bkgd->bqgrd", weights, v[:, :, :2]).flatten(2, 3)
        elif self.layout == "sinks":
            scores = torch.einsum("bqhd,bkhd->bhqk", q, k)
            weights = functional.pad(scores, (0, 1)).softmax(-1)[..., :-1]
            heads = (weights @ v.transpose(1, 2)).transpose(1, 2)
        else:
            weights = torch.einsum(f"bqhd,bkhd->{self.layout}", q, k).softmax(-1)
            heads = torch.einsum(f"{self.layout},bkhd->bqhd", weights, v)
        Attention.seen.append(weights.detach())
        return x + self.out((heads * self.gain.to(x.device)).flatten(2))

    seen = []  # noqa: RUF012


def transformer(join, class_at):
    def flow(m, x):
        tokens, patches = m.tokens.weight.expand(len(x), -1, -1), m.embed(x).flatten(2).mT
        return m.head(m.last(m.first(torch.cat(join(tokens[:, :1], tokens[:, 1:], patches), 1)))[:, class_at])

    def parts():
        ends = {"embed": nn.Conv2d(3, 8, 8, 8), "tokens": nn.Embedding(3, 8), "head": nn.Linear(8, 3)}
        return {**ends, "first": Attention(), "last": Attention()}

    return seeded(lambda: Block(flow, **parts()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_pictures_tokens_are_found_where_they_lie(record, layout):
    join, class_at, patches = LAYOUTS[layout]
    model, x, patches = transformer(join, class_at), pictures(3), [*patches]
    Attention.seen.clear()
    activation, gradient = map(torch.tensor, plain_hook(model, "first", x))
    steps = [(weights.mean(1) + torch.eye(weights.shape[-1])) / 2 for weights in Attention.seen[:2]]
    a, g = (each[:, patches].unflatten(1, (4, 4)) for each in (activation, gradient))
    sweep = {"reduce": ["mean", "cls", "pool:2"]}
    mean, summary, pooled = record(model, x, layers="first", attribution=["gradcam", "rollout"], sweep=sweep).runs
    assert_close(mean["first"].activation, a.mean((1, 2)))
    assert_close(summary["first"].activation, activation[:, class_at])
    assert_close(pooled["first"].activation, functional.avg_pool2d(a.movedim(3, 1), 2).movedim(1, 3))
    assert_close(mean["first"].gradcam, (a * g.mean((1, 2), keepdim=True)).sum(3).relu())
    assert_close(mean.attributions["rollout"], (steps[1] @ steps[0])[:, class_at, patches].unflatten(1, (4, 4)))


def test_tokens_that_their_values_choose_are_on_no_grid(record):
    def brightest(c, _, patches):
        chosen = patches.sum(2).topk(patches.shape[1] // 4).indices
        return [c, patches.gather(1, chosen[..., None].expand(-1, -1, 8))]

    model, x = transformer(brightest, 0), pictures(3)
    results = record(model, x, layers="first", attribution="hirescam")
    assert "grid" not in results["first"].activation.attrs and results["first"].hirescam.shape == (3, 4)


def test_a_volumes_patches_in_another_order(record):
    def flow(m, x):
        return m.head(m.mix(m.embed(x).permute(0, 3, 4, 2, 1).flatten(1, 3)).tanh().mean(1))

    model = seeded(lambda: Block(flow, embed=nn.Conv3d(1, 5, 2, 2), mix=nn.Linear(5, 5), head=nn.Linear(5, 2)))
    x = pictures(3, (6, 12)).view(3, 1, 6, 6, 6)
    activation, gradient = map(torch.tensor, plain_hook(model, "mix", x))
    true = (activation * gradient).sum(2).relu().unflatten(1, (3, 3, 3)).permute(0, 3, 1, 2)
    assert_close(record(model, x, layers="mix", attribution="hirescam")["mix"].hirescam, true)


def test_heads_ahead_of_windows_and_as_many_windows_as_rows(record):
    sizes = {"img_size": 64, "embed_dims": (6, 6, 6), "num_heads": (3, 3, 3), "depths": (1, 1, 1), "num_classes": 3}
    model, x = seeded(lambda: timm.models.nest.Nest(**sizes)), pictures(2, (64, 64))
    layer = "levels.0.transformer_encoder.0.attn"
    results = record(
        model, x, layers=layer, hook=["forward", "attention"], edit={"kind": "zero", "layer": layer, "head": 1}
    )
    assert results[layer].activation.axes == ("sample", "window", "token", "feature")
    assert results[layer].attention.axes == ("sample", "head", "window", "query", "key")
    classes = model(x).argmax(1)
    # NesT lays a head's features side by side with the other heads', and not one head after another.
    model.get_submodule(layer).proj.register_forward_pre_hook(lambda _, x: x[0] * (torch.arange(6) % 3 != 1))
    assert_close(results.samples["target"], model(x)[range(2), classes])


def reader(middle):
    def flow(m, ids):
        return m.head(m.middle(m.embed(ids)).mean(1))

    return seeded(lambda: Block(flow, embed=nn.Embedding(9, 8), middle=middle(), head=nn.Linear(8, 3)))


IDS = torch.tensor([[1, 5, 2, 7], [3, 0, 8, 4], [6, 6, 1, 2]])  # as many tokens as there are heads


@pytest.mark.parametrize(
    ("layout", "axes"),
    [("bqhk", "query head key"), ("bgrqk", "head head_2 query key"), ("sinks", "head query key")],
)
def test_a_head_is_a_head_in_any_layout(record, layout, axes):
    model = reader(lambda: Attention(layout))
    edit, sweep = {"kind": "zero", "layer": "middle", "head": 1}, {"edit.kind": ["none", "zero"]}
    results = record(model, IDS, layers="middle", hook="attention", target=0, edit=edit, sweep=sweep)
    plain, edited = results.runs
    model(IDS)
    assert_close(plain["middle"].attention, Attention.seen[-1])
    assert plain["middle"].attention.axes == ("sample", *axes.split())
    model.middle.gain[1] = 0
    assert_close(edited.samples["target"], model(IDS)[:, 0])


def test_an_attention_that_cannot_be_followed_is_not_passed_over(record):
    def flow(m, x):
        near = ((x @ x.mT).softmax(-1).diagonal(dim1=1, dim2=2)[..., None]) * x
        return near + m.far(x)

    model = reader(lambda: Block(flow, far=Attention()))
    assert "attention_missed" in row(record(model, IDS, layers="middle", hook="attention"), "middle", "attention").cause
    with pytest.raises(hookrun.BadInput, match="cannot follow to its heads"):
        record(model, IDS, hook="none", edit={"kind": "zero", "layer": "middle", "head": 0})


def test_rows_of_tokens_and_heads_are_not_counted_as_tokens(record):
    model = reader(lambda: Block(lambda m, x: m.norm(x.reshape(-1, 2)).view_as(x), norm=nn.LayerNorm(2)))
    with pytest.raises(hookrun.BadInput, match="rows are not the sample's tokens"):
        record(model, IDS, layers="middle.norm", positions="last")
    results = record(model, IDS, layers="middle.norm", hook="forward", reduce="max")
    assert_close(results["middle.norm"].activation, model.middle.norm(model.embed(IDS).view(3, -1, 2)).amax(1))


def test_what_a_causal_convolution_discards_is_no_position(record):
    model = reader(lambda: Block(lambda m, x: m.conv(x.mT)[..., :-2].mT, conv=nn.Conv1d(8, 8, 3, padding=2)))
    true = model.middle.conv(model.embed(IDS).mT)[..., :4]
    last, mean = record(model, IDS, layers="middle.conv", hook="forward", sweep={"reduce": ["last", "mean"]}).runs
    assert_close(last["middle.conv"].activation, true[..., -1])
    assert_close(mean["middle.conv"].activation, true.mean(2))


def test_a_segmentations_probability_is_the_mean_over_its_pixels(record):
    model, x = seeded(lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 2, 1))), pictures(2)
    results = record(model, x, layers="0", target=1, attribution="hirescam", metrics="deletion")
    chances = model(x).softmax(1).mean((2, 3))
    assert_close(results.samples["confidence"], chances[range(2), results.samples["prediction"][:]])
    blank = model(0 * x).softmax(1)[:, 1].mean().item()
    assert results.metrics["0/hirescam.deletion"][:] == pytest.approx(
        (chances[:, 1].detach().numpy() + blank) / 2, abs=0.05
    )


def test_a_metric_that_cannot_be_had_is_reported(record):
    def flow(m, x):
        return m.head(m.conv(torch.cat([x, x.flip(3)])).mean((2, 3))).unflatten(0, (2, -1)).mean(0)

    model = seeded(lambda: Block(flow, conv=nn.Conv2d(3, 4, 3), head=nn.Linear(4, 2)))
    results = record(model, pictures(2), layers="conv", attribution="gradcam", metrics="deletion")
    assert row(results, "conv", "gradcam").cause == "no_positions" and not results.metrics


def warped(x, matrix):
    grid = functional.affine_grid(x.new_tensor(matrix).expand(len(x), 2, 3), x.shape, align_corners=False)
    return functional.grid_sample(x, grid, align_corners=False)


def patches_through(arrange, width):
    """A picture's patches of `width` channels, in some arrangement at `layer`."""

    def flow(m, x):
        return m.head(m.layer(arrange(m.embed(x))).tanh().flatten(1)[:, :32])

    return seeded(lambda: Block(flow, embed=nn.Conv2d(3, width, 4, 4), layer=nn.Identity(), head=nn.Linear(32, 3)))


@pytest.mark.parametrize(
    ("arrange", "size", "width", "axes"),
    [
        (lambda x: x.flatten(2).mT, (32, 32), 64, ("token", "feature")),
        (lambda x: x.flatten(2).mT, (16, 16), 16, ("token", "feature")),
        (lambda x: x.flatten(2), (32, 32), 64, ("channel", "token")),
        (lambda x: x.permute(0, 3, 2, 1), (16, 32), 8, ("width", "height", "channel")),
        (lambda x: x.permute(0, 2, 3, 1), (32, 32), 8, ("height", "width", "channel")),
        (lambda x: x.permute(0, 2, 1, 3), (32, 32), 8, ("height", "channel", "width")),
        (lambda x: x.mT, (32, 32), 8, ("channel", "width", "height")),
        (lambda x: functional.adaptive_avg_pool2d(x, 2), (16, 32), 8, ("channel", "height", "width")),
    ],
)
def test_sizes_that_coincide_do_not_name_the_axes(record, arrange, size, width, axes):
    model, x = patches_through(arrange, width), pictures(3, size)
    whole, mean = record(model, x, layers="layer", hook="forward", sweep={"reduce": ["none", "mean"]}).runs
    assert whole["layer"].activation.axes[1:] == axes
    assert_close(mean["layer"].activation, model.embed(x).mean((2, 3)))


def test_a_layer_that_mixes_as_many_tokens_as_it_has_channels_is_not_guessed_at(record):
    model = seeded(lambda: timm.models.MlpMixer(img_size=32, patch_size=8, num_blocks=1, embed_dim=16, num_classes=3))
    with pytest.raises(hookrun.BadInput, match="cannot tell which of its axes are positions"):
        record(model, pictures(3), layers="blocks.0.mlp_tokens", hook="forward", reduce="mean")


@pytest.mark.parametrize(
    ("prepare", "is_displaced"),
    [
        (lambda x: x.flip(3), True),
        (lambda x: x.roll(12, 2), True),
        (lambda x: x[..., 12:36, 12:36], True),
        (lambda x: functional.pad(x, (0, 24)), True),
        (lambda x: torch.cat(x.chunk(2, 2), 3), True),
        (lambda x: warped(x, [[-1.0, 0, 0], [0, 1, 0]]), True),
        (lambda x: warped(x, [[1.0, 0, 0], [0, 1, 0]]), False),
        (lambda x: x, False),
        (lambda x: x.mT, False),
        (lambda x: functional.pad(x, (1, 1, 1, 1)), False),
        (lambda x: functional.max_pool2d(x[..., :47, :47], 3, 2, 1), False),
        (lambda x: functional.interpolate(functional.avg_pool2d(x, 16), scale_factor=16), False),
    ],
)
def test_a_map_that_does_not_lie_over_the_picture_says_so(record, prepare, is_displaced):
    def flow(m, x):
        return m.head(m.conv(prepare(x)).tanh().mean((2, 3)))

    model = seeded(lambda: Block(flow, conv=nn.Conv2d(3, 4, 2, 2), head=nn.Linear(4, 3)))
    results = record(model, pictures(2, (48, 48)), layers="conv", hook="none", attribution="layercam")
    assert ("displaced_map" in row(results, "conv", "layercam").cause) == is_displaced


def padded_texts():
    ids = torch.randint(1, 20, (4, 7), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(7) < torch.tensor([7, 4, 6, 5])[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


class Reads(nn.Module):
    def __init__(self, arrange):
        super().__init__()
        self.arrange, self.embed, self.layer, self.head = arrange, nn.Embedding(20, 5), nn.Tanh(), nn.Linear(5, 3)

    def forward(self, input_ids, attention_mask):
        return self.head(self.layer(self.arrange(self.embed, input_ids))[:, 0])


@pytest.mark.parametrize(
    "arrange",
    [
        lambda embed, ids: embed(ids).flip(1),
        lambda embed, ids: embed(ids.flip(1)),
        lambda embed, ids: embed(ids)[:, torch.arange(ids.shape[1] - 1, -1, -1)],
        lambda embed, ids: torch.cat([embed.weight[:3].expand(len(ids), -1, -1), embed(ids)], 1),
        lambda embed, ids: embed(ids)[:, ::2],
    ],
)
def test_positions_are_not_counted_among_other_tokens_than_the_texts(record, arrange):
    model, texts = seeded(lambda: Reads(arrange)), padded_texts()
    for keys in ({"positions": 1}, {"edit": {"kind": "zero", "layer": "layer", "at": "1:"}}):
        with pytest.raises(hookrun.BadInput, match=r"not (those of )?the sample's"):
            record(model, texts, layers="layer", hook="forward", **keys)
    alone = (ids[mask > 0][None] for ids, mask in zip(*texts.values(), strict=True))
    means = torch.cat([arrange(model.embed, ids).tanh().mean(1) for ids in alone])
    assert_close(record(model, texts, layers="layer", hook="forward", reduce="mean")["layer"].activation, means)


def test_a_value_for_each_pair_of_tokens_has_no_mean_to_put_in(record):
    model = seeded(lambda: Reads(lambda embed, ids: embed(ids) @ embed(ids).mT))
    model.head = Block(lambda _, first: torch.stack([first[:, 0], first[:, 1]], 1))
    with pytest.raises(hookrun.BadInput, match="each pair of positions"):
        record(model, padded_texts(), hook="none", target=0, edit={"kind": "mean", "layer": "layer"})


def test_a_second_pictures_patches_are_no_class_tokens(record):
    class Tracks(Block):
        def forward(self, template, search):
            tokens = torch.cat([self.embed(template).flatten(2), self.embed(search).flatten(2)], 2).mT
            return self.head(self.layer(tokens).mean(1))

    model = seeded(lambda: Tracks(None, embed=nn.Conv2d(3, 6, 8, 8), layer=nn.Tanh(), head=nn.Linear(6, 3)))
    both = {"template": pictures(3, (16, 16)), "search": pictures(3)}
    tokens = torch.cat([model.embed(each).flatten(2) for each in both.values()], 2).tanh()
    assert_close(record(model, both, layers="layer", hook="forward", reduce="mean")["layer"].activation, tokens.mean(2))


def test_neither_of_two_softmaxes_passes_for_the_map_that_mixes_them(record):
    def attend(m, x):
        return (((x @ x.mT).softmax(-1) + m.places(x).mT[:, : x.shape[1]].softmax(-1)) / 2) @ x

    def flow(m, x):
        return m.head(m.layer(m.embed(x).flatten(2).mT).mean(1))

    ends = {"embed": nn.Conv2d(3, 6, 8, 8), "head": nn.Linear(6, 3)}
    model = Block(flow, layer=Block(attend, places=nn.Linear(6, 16)), **ends)
    found = row(record(model, pictures(3), layers="layer", hook="attention"), "layer", "attention")
    assert (found.status, found.cause) == ("skipped", "attention_missed")


def test_an_attention_without_an_axis_of_heads_has_none_to_edit(record):
    def flow(m, x):
        return m.head(m.layer(m.embed(x).flatten(2).mT).mean(1))

    layer = Block(lambda _, x: (x @ x.mT).softmax(-1) @ x)
    model = Block(flow, embed=nn.Conv2d(3, 6, 8, 8), layer=layer, head=nn.Linear(6, 3))
    with pytest.raises(hookrun.BadInput, match="which of its axes holds the heads"):
        record(model, pictures(3), hook="none", edit={"kind": "zero", "layer": "layer", "head": 1})


@pytest.mark.parametrize("tables", [1, 2])
def test_a_texts_map_is_of_the_table_that_its_tokens_are_looked_up_in(record, tables):
    class LooksUp(Block):
        def forward(self, input_ids, attention_mask):
            places = self.places(torch.arange(input_ids.shape[1], device=input_ids.device))
            states = places + sum(table(input_ids) for table in self.words)
            return self.head((states.tanh() * attention_mask[..., None]).sum(1))

    def parts():
        words = nn.ModuleList(nn.Embedding(20, 5) for _ in range(tables))
        return {"places": nn.Embedding(32, 5), "words": words, "head": nn.Linear(5, 3)}

    model, texts = seeded(lambda: LooksUp(None, **parts())), padded_texts()
    results = record(model, texts, hook="none", target=1, attribution="input_x_gradient")
    value, gradient = plain_hook(model, "words.0", *texts.values(), target=lambda logits: logits[:, 1])
    assert_close(results.attributions["input_x_gradient"], value * gradient)
    assert ("input_assumed" in results.rows[0].cause) == (tables > 1)


@pytest.mark.parametrize("by_column", [False, True])
def test_the_grid_of_a_picture_of_another_size_is_found_again(record, by_column):
    def flow(m, x):
        patches = m.embed(x)
        return m.head(m.layer((patches.mT if by_column else patches).flatten(2).mT).square().mean(1))

    model = seeded(lambda: Block(flow, embed=nn.Conv2d(3, 5, 4, 4), layer=nn.Tanh(), head=nn.Linear(5, 3)))
    data = [pictures(1, size, seed)[0] for seed, size in enumerate([(32, 32), (35, 27), (50, 23)])]
    maps = record(model, data, layers="layer", hook="none", target=1, attribution="layercam")["layer"].layercam
    for number, picture in enumerate(data):
        a = model.embed(picture).tanh()
        [g] = torch.autograd.grad(model.head(a.square().mean((1, 2)))[1], a)
        assert_close(maps.row(number), (g.relu() * a).sum(0).relu())


def test_channels_ahead_of_a_strip_are_no_heads(record):
    model = patches_through(lambda x: torch.cat([x.mean(3, True), x.mean(2, True).mT], 2), 6)
    assert "head" not in record(model, pictures(3), layers="layer", hook="forward")["layer"].activation.axes


def test_positions_must_fit_each_of_a_layers_sequences(record):
    model = seeded(lambda: Reads(lambda embed, ids: embed(ids)))
    model.layer = Block(lambda m, x: m.both(x)[1], both=Block(lambda _, x: (x[:, ::2].tanh(), x.tanh())))
    with pytest.raises(hookrun.BadInput, match="not those of the sample's text"):
        record(model, padded_texts(), layers="layer.both", hook="forward", positions=1)


def test_a_rows_size_leaves_out_what_a_model_adds_to_fill_a_window(record):
    model = seeded(lambda: Reads(lambda embed, ids: embed(functional.pad(ids, (0, -ids.shape[1] % 4)))))
    texts = padded_texts()
    stored = record(model, texts, layers="layer", hook="forward")["layer"].activation
    for number, (ids, mask) in enumerate(zip(*texts.values(), strict=True)):
        assert_close(stored.row(number), model.embed(ids[mask > 0]).tanh())


def test_embeddings_that_lie_time_first_are_varied_in_their_own_layout(record):
    def flow(m, ids):
        return m.head(m.embed(ids.T).cumsum(0).tanh().mean(0))

    model = seeded(lambda: Block(flow, embed=nn.Embedding(20, 5), head=nn.Linear(5, 3)))
    ids, quiet = padded_texts()["input_ids"][:, :4], {"smoothgrad": {"noise": 1e-7}}
    results = record(model, ids, hook="none", target=1, attribution="smoothgrad", attribution_options=quiet)
    _, gradient = plain_hook(model, "embed", ids, target=lambda logits: logits[:, 1])
    assert_close(results.attributions["smoothgrad"], gradient.swapaxes(0, 1), 1e-3)
