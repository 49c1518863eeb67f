import sys
from dataclasses import make_dataclass

import pytest
from pydantic import BaseModel, create_model

from remit.actors.journal.encoding import encode, pack, unpack
from remit.protocol import codec
from remit.protocol.errors import JournalError
from tests.journal.suite import record


def read(block):
    return unpack([block])[0].value


def from_another_process(module, qualname, **fields):
    """A block that names a class which this process has not encoded."""
    stand_in = create_model("#" * len(qualname), __module__=module, **dict.fromkeys(fields, (int, ...)))
    return pack([codec.encode(list(record(stand_in(**fields)))).replace(b"#" * len(qualname), qualname.encode())])


def test_of_namesakes_the_one_last_defined_or_encoded_wins():
    def define():
        class Local(BaseModel):
            x: int

        return Local

    older, newer = define(), define()
    block = pack([encode(record({"nested": [older(x=1)]}))])
    assert type(read(block)["nested"][0]) is older
    encode(record(newer(x=1)))
    assert type(read(block)["nested"][0]) is newer
    newest = define()
    assert read(block) == {"nested": [newest(x=1)]}


def test_a_script_s_class_is_found_in_a_module_unless_two_fit():
    block = from_another_process("__main__", "Shipment", x=1)
    first = create_model("Shipment", __module__="shop", x=(int, ...))
    assert read(block) == first(x=1)
    second = create_model("Shipment", __module__="port", x=(int, ...))
    assert read(block) == {"x": 1}
    assert read(from_another_process("port", "Shipment", x=1)) == second(x=1)


def test_a_library_s_namesake_is_not_taken():
    assert read(from_another_process("__main__", "RootModel", x=1)) == {"x": 1}


def test_nothing_is_imported():
    assert read(from_another_process("this", "Zen", x=1)) == {"x": 1}
    assert "this" not in sys.modules


def test_a_class_that_no_longer_fits_is_a_clear_error():
    block = pack([encode(record(make_dataclass("Grown", ["x"])(1)))])
    grown = make_dataclass("Grown", ["x", "added"])
    with pytest.raises(JournalError, match=r"changed since.*added"):
        assert read(block) == grown(1, None)


@pytest.mark.parametrize("value", ["short", "long " * 500])
def test_any_changed_or_missing_byte_is_noticed(value):
    block = pack([encode(record(value))])
    assert read(block) == value
    for index in range(len(block)):
        for damaged in (block[:index], block[:index] + bytes([block[index] ^ 1]) + block[index + 1 :]):
            with pytest.raises(JournalError, match="checksum"):
                read(damaged)
