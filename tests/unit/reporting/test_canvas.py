"""Text rendering for the logged images."""

from lightning_noisegrad.reporting import canvas


def test_distinct_cjk_characters_render_differently():
    assert canvas.render_text("夜").tobytes() != canvas.render_text("雨").tobytes()
