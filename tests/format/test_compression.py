import gzip
import random
import struct

import pytest

from otel_ml._format import segment

FLOATS = struct.pack("<20000d", *(random.Random(n).random() for n in range(20_000)))
TEXT = b"".join(b"train/loss step %d " % n for n in range(20_000))


@pytest.mark.parametrize(
    "data",
    [b"", b"x", FLOATS, TEXT, TEXT + FLOATS[:20_000] + TEXT],
    ids=["empty", "short", "floats", "text", "text around floats"],
)
def test_any_content_comes_back_and_is_about_as_small_as_gzip_makes_it(data):
    packed = segment.gzipped(data, to_keep=True)

    assert gzip.decompress(packed) == gzip.decompress(segment.gzipped(data)) == data
    assert len(packed) <= 1.1 * len(gzip.compress(data, 6))


def test_a_journal_that_turns_from_floats_to_text_compresses_the_text():
    compressor = segment.Compressor()
    first, second = compressor.add(FLOATS), compressor.add(TEXT)

    assert gzip.decompress(first + second + compressor.finish()) == FLOATS + TEXT
    assert len(second) < len(TEXT) / 4
