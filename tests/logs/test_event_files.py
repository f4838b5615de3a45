"""The parser: every kind of number, and files that are cut, corrupt or hostile."""

import math
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dumpwatch.sources.logs import event_file
from dumpwatch.sources.logs.values import TagTable
from tests.support.live import checked
from tests.support.logs import Writer, event, framed, header, nested, scalar, varint


def read_all(path, wanted=1000):
    """The values as tag, step and number, and what was wrong."""
    tags, offset, values, faults, more = TagTable(), 0, [], [], True
    while more:
        chunk = event_file.read(str(path), offset, path.stat().st_size, wanted, tags)
        values += [(tags[tag], step, value) for step, _, value, _, tag in chunk.values.tolist() if tag >= 0]
        faults += filter(None, (chunk.fault, chunk.tail))
        assert chunk.end > offset or not chunk.more
        offset, more = chunk.end, chunk.more
    return values, faults


def tensor(dtype, content, shape=b""):
    proto = b"\x08" + varint(dtype) + nested(2, shape) + content
    return nested(5, nested(1, nested(1, b"x") + nested(8, proto)))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (tensor(1, nested(5, struct.pack("<f", 1.5))), [1.5]),
        (tensor(1, b"\x2d" + struct.pack("<f", 1.5)), [1.5]),
        (tensor(1, nested(4, struct.pack("<f", -2.5))), [-2.5]),
        (tensor(2, nested(6, struct.pack("<d", 1e300))), [1e300]),
        (tensor(3, nested(4, struct.pack("<i", -7))), [-7]),
        (tensor(9, nested(10, varint(-(2**40)))), [-(2**40)]),
        (tensor(19, nested(4, np.float16(-6e-8).tobytes())), [float(np.float16(-6e-8))]),
        (tensor(19, nested(13, varint(0x7C00))), [math.inf]),
        (tensor(19, nested(4, np.float16(1234).tobytes())), [1234]),
        (tensor(14, nested(4, b"\xc0\x3f")), [1.5]),
        (tensor(7, nested(8, b"text")), []),
        (tensor(1, nested(5, struct.pack("<2f", 1, 2)), shape=nested(2, b"\x08\x02")), []),
    ],
)
def test_a_tensor_with_no_dimensions_is_a_number(root, content, expected):
    writer = Writer(root)
    assert read_all(writer.append(writer.record(3, content)).path) == ([("x", 3, each) for each in expected], [])


def test_the_values_of_real_files_are_those_that_their_script_wrote(samples):
    first, _ = sorted((samples("logs") / "tensorboard/kinds").glob("events.*"))
    values, faults = read_all(first)
    by_tag = {tag: [(step, value) for own, step, value in values if own == tag] for tag, _, _ in values}
    assert (faults, list(by_tag)) == ([], ["simple", "tensor32", "tensor64", "lm loss vs samples"])
    assert by_tag["tensor64"][:8] == [(step, 2 / (1 + step)) for step in range(8)]
    assert by_tag["simple"][:8] == by_tag["tensor32"][:8] == [(n, float(np.float32(2 / (1 + n)))) for n in range(8)]
    (summary,) = (samples("logs") / "mindspore-summary/record").glob("*_MS")
    assert str(read_all(summary)[0]) == str([("loss", n + 1, v) for n, v in enumerate([2.0, 1.0, math.inf, math.nan])])


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """A file's path and bytes, and where each record of a value ends."""
    writer, ends = Writer(tmp_path_factory.mktemp("sound")), []
    for step in range(30):
        ends.append(writer.add(("loss", step, step)).path.stat().st_size)
    return writer.path, writer.path.read_bytes(), ends


@given(st.integers(0, 1500), st.integers(1, 40))
def test_a_cut_costs_only_the_tail(sound, length, wanted):
    path, data, ends = sound
    path.write_bytes(data[:length])
    values, faults = read_all(path, wanted)
    assert [step for _, step, _ in values] == [step for step, end in enumerate(ends) if end <= length]
    assert bool(faults) == (length not in (0, 40, *ends) and length < len(data))


@settings(max_examples=200)
@given(st.integers(40, 1200), st.integers(1, 255), st.integers(1, 40))
def test_a_changed_byte_costs_only_its_record(sound, place, change, wanted):
    path, data, ends = sound
    path.write_bytes(data[:place] + bytes([data[place] ^ change]) + data[place + 1 :])
    values, faults = read_all(path, wanted)
    lost = sum(end <= place for end in ends)
    assert [step for _, step, _ in values] == [step for step in range(30) if step != lost]
    assert faults


_FIELDS = st.recursive(
    st.binary(max_size=12) | st.builds(varint, st.integers(-5, 2**64)),
    lambda inner: st.builds(nested, st.sampled_from([1, 2, 4, 5, 7, 8]), st.lists(inner, max_size=3).map(b"".join)),
)


@settings(max_examples=300)
@given(st.lists(_FIELDS, max_size=4).map(b"".join), st.integers(0, 3))
def test_any_message_with_a_sound_checksum_leaves_the_next_record_whole(sound, content, depth):
    for field in (8, 1, 5)[depth:]:
        content = nested(field, content)
    sound[0].write_bytes(framed(content) + framed(event(1.0, 9, scalar("loss", 2.0))))
    assert read_all(sound[0])[0][-1] == ("loss", 9, 2.0)


def test_a_large_image_and_a_long_stretch_of_zeros_are_passed(root):
    writer = Writer(root).losses([1.0])
    writer.append(writer.record(0, nested(5, nested(1, nested(4, bytes(300_000)))))).losses([2.0], first=1)
    values, faults = read_all(writer.append(bytes(600_000)).losses([3.0], first=2).path, wanted=10)
    assert [value for _, _, value in values] == [1, 2, 3]
    assert "is corrupt" in faults[0]


def test_a_record_past_the_limit_is_not_read(root):
    writer, length = Writer(root), event_file.MAX_RECORD_BYTES + 1
    with open(writer.append(header(length)).path, "r+b") as file:
        file.truncate(file.seek(0, 2) + length + 4)
    values, (fault,) = read_all(writer.losses([3.0]).path)
    assert (values, fault) == ([("loss", 0, 3.0)], "the record at byte 40 is larger than the limit of 64 MiB")


def test_a_corrupt_record_is_reported_while_the_job_writes_on(root, live):
    writer = Writer(root, ago=1).losses([1.0] * 5).append(b"\xff" * 20).losses([1.0] * 5, first=5)
    for step in range(10, 13):
        writer.losses([1.0], first=step)
        status = live.poll()
        assert (status.verdict, status.checked.iterations, status.unreadable_total) == ("unchecked", step + 1, 1)
    assert "is corrupt" in status.unreadable[0].reason
    live.restart()
    assert live.settle().unreadable == status.unreadable


def test_a_record_that_is_being_written_is_waited_for(root, live):
    writer = Writer(root, ago=1).losses([1.0] * 5)
    record = writer.record(5, scalar("loss", math.nan))
    writer.append(record[:20])
    assert (live.settle().unreadable_total, checked(root).unreadable_now) == (0, 1)
    live.poll(400)
    assert "is cut off" in live.poll().unreadable[0].reason
    writer.append(record[20:])
    status = live.settle()
    assert (status.unreadable, [each.iteration for each in status.incidents]) == ((), [5])


@pytest.mark.parametrize("content", [b"", b"some text that is longer than a header\n" * 9])
def test_a_file_with_no_events_is_never_healthy(root, content):
    (root / "events.out.tfevents.1.host").write_bytes(content)
    assert checked(root).verdict == "unchecked"


def test_too_many_tags_are_refused(root):
    writer = Writer(root).losses([1.0])
    many = b"".join(scalar(f"tag{number}", 1.0) for number in range(11_000))
    writer.append(b"".join(writer.record(0, many.replace(b"tag", start)) for start in (b"one", b"two", b"six")))
    assert "more than 20,000 tags" in checked(root).unreadable[0].reason


def test_steps_and_times_of_any_size_do_no_harm(root):
    writer = Writer(root)
    for moment, step in [(math.nan, -5), (math.inf, 3), (-1.0, 2**40), (1e300, 2**63 - 1)]:
        writer.append(framed(event(moment, step, scalar("loss", 1.0) + scalar("\x1b[2J", 1.0))))
    status = checked(root)
    assert (status.verdict, status.checked.iterations, status.ranks[0].iteration) == ("healthy", 4, 2**53)
