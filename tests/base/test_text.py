import pytest

from otel_ml._base.text import decode, encoding_of

TEXTS = {
    "short": "a=1\n",
    "accents": "epoch;précision\n0;0,5\n",
    "colours": "\x1b[32mstep 1\x1b[0m \x1b[1mloss=0.5\x1b[0m\n" * 40,
    "a banner": "#" * 80 + "\nloss=1\n",
    "punctuation": '[{"a":1},{"a":2}]',
    "progress bars": " 10%|██        | 1/10 [00:01<00:09, loss=0.5]\r" * 40,
    "chinese": "损失,准确率,step\n0,1,2\n",
    "an emoji where the head ends": "loss=1\n" * 72 + "step=1🚀🚀",
    "the name of another encoding": "# coding: latin-1\nprécision=1\n",
}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_text_comes_back_as_it_was_saved(text, encoding):
    assert decode(text.encode(encoding)) == text


def test_a_file_that_ends_within_a_character_keeps_its_encoding():
    data = "loss=1 🚀\n".encode("utf-16")

    assert {encoding_of(data[:end]) for end in range(4, len(data))} == {"utf_16"}


@pytest.mark.parametrize("damage", [b"\xff", b"\x81\x8d", b"\0", b"\0" * 4096])
@pytest.mark.parametrize("before", ["", "précision=1\n"])
def test_damage_leaves_the_rest_of_utf_8_as_it_is(before, damage):
    text = decode(before.encode() + damage + "\nprécision=2\n".encode(), errors="replace")

    assert text.startswith(before)
    assert text.endswith("\nprécision=2\n")
