from ckptscope.views.text.shortening import shortened


def short(text, room, rivals=()):
    return shortened(text, lambda candidate: len(candidate) <= room, rivals)


def test_a_cached_model_keeps_its_name():
    path = "/home/me/.cache/huggingface/hub/models--org--tiny-llama"
    path += f"/snapshots/{'ab' * 20}/model.safetensors"
    assert short(path, 40) == "…/org--tiny-llama/…/model.safetensors"


def test_a_name_keeps_what_tells_it_from_its_neighbours():
    names = [
        f"model.{part}.layers.{{0..3}}.self_attention.query_projection.weight"
        for part in ("encoder", "decoder")
    ]
    shown = [short(name, 40, names) for name in names]
    assert "encoder" in shown[0]
    assert "decoder" in shown[1]
    assert max(map(len, shown)) <= 40


def test_one_long_word_keeps_both_ends():
    assert short("a" + "x" * 50 + "z", 12) == "axxxxx…xxxxz"


def test_names_that_differ_in_several_parts_stay_distinct():
    blocks = ("resblocks.{0..5}", "noise_res.{0..1}")
    names = [
        f"decoder.decoder.generator.{block}.convs{number}.{{0..2}}.weight"
        for block in blocks
        for number in (1, 2)
    ]
    assert [short(name, 35, names) for name in names] == [
        "…resblocks.{0..5}.convs1.…weight",
        "…resblocks.{0..5}.convs2.…weight",
        "…noise_res.{0..1}.convs1.…weight",
        "…noise_res.{0..1}.convs2.…weight",
    ]


def test_a_folder_stays_whole_when_the_files_usual_name_has_to_go():
    assert short("sdxl/unet/diffusion_pytorch_model.safetensors", 39) == "sdxl/unet/…"


def test_a_word_that_differs_is_kept_before_an_index_that_does():
    end = "transformer_blocks.0.ff.net.0.proj.weight"
    names = [f"down_blocks.0.attentions.0.{end}", f"up_blocks.1.attentions.{{0..1}}.{end}"]
    assert [short(name, 37, names).split(".")[0] for name in names] == ["down_blocks", "up_blocks"]


def test_a_name_of_very_many_levels_keeps_both_ends():
    assert short("first." + "x." * 2000 + "last", 14) == "first.x…x.last"
