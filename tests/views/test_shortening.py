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
