"""Seeded damage to chunk lists, journals and records."""

import random

from p2pimg.oci.chunks import Cutter, Layout
from p2pimg.store.files import decode_entries, encode_entries, list_size
from p2pimg.store.records import Records


def mangled(data, source):
    data, at = bytearray(data), source.randrange(len(data))
    match source.randrange(3):
        case 0:
            data[at] ^= 1 << source.randrange(8)
        case 1:
            del data[at:]
        case 2:
            data[at : at + source.randrange(40)] = source.randbytes(source.randrange(40))
    return bytes(data)


def test_a_damaged_list_gives_only_true_entries():
    source, layout, chunks = random.Random(1), Layout.of(3_000_000), {}
    for index in range(layout.count):
        cutter = Cutter(layout, index)
        cutter.update(source.randbytes(layout.length(index)))
        chunks[index] = cutter.finish()
    data = encode_entries(chunks.values())
    assert decode_entries(data, layout) == chunks and len(data) <= list_size(layout)
    assert decode_entries(data, Layout.of(1 << 34)) == {}
    for _ in range(3000):
        assert decode_entries(mangled(data, source), layout).items() <= chunks.items()


async def test_damaged_records_give_only_true_values(tmp_path):
    source, path = random.Random(2), tmp_path / "records.db"
    rows = {f"tag/{number}": source.randbytes(80) for number in range(150)}
    records = Records(tmp_path)
    for key, value in rows.items():
        records.table("facts").put(key, value)
    assert await records.save()
    sound, noticed = path.read_bytes(), 0
    for _ in range(300):
        path.write_bytes(mangled(sound, source))
        (again := Records(tmp_path)).load()
        assert dict(again.table("facts").items()).items() <= rows.items()
        noticed += bool(again.damaged)
    assert noticed > 150


async def test_records_outlive_the_loss_of_their_file(tmp_path):
    records, path = Records(tmp_path), tmp_path / "records.db"
    for number, harm in enumerate((lambda: None, path.unlink, lambda: path.write_bytes(b"x" * 9000))):
        harm()
        records.table("pins").put(str(number), b"kept")
        assert await records.save() or await records.save()
        (again := Records(tmp_path)).load()
        assert len(again.table("pins").items()) == number + 1
