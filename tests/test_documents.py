import os

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from remit.actors.tools.documents import DocumentError, load_yaml, read_document

CARD = "---\nname: clerk\nrole:\n  may_read:\n    - orders\n    - café\n---\nBe brief.\n\n---\nMore.\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="card.md"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_document(tmp_path / name)

    return read


@pytest.mark.parametrize(
    "saved", [CARD, "\ufeff" + CARD, CARD.replace("\n", "\r\n"), CARD.replace("\n", "\r"), "--- \n" + CARD[4:]]
)
def test_front_matter_and_body_however_the_file_was_saved(read, saved):
    document = read(saved)
    assert document.fields == {"name": "clerk", "role": {"may_read": ["orders", "café"]}}
    assert (document.body, document.body_line) == ("Be brief.\n\n---\nMore.\n", 8)


def test_errors_give_file_line_and_field(read):
    document = read("\n\n" + CARD)
    assert str(document.error("unknown.", "role", "may_read", 1)) == f"{document.path}:8: role.may_read.1: unknown."
    assert document.line_of("role", "absent") == 5


def test_markdown_without_front_matter_is_all_body(read):
    document = read("# Notes\n---\na: b\n---\n")
    assert (document.fields, document.body) == ({}, "# Notes\n---\na: b\n---\n")


@pytest.mark.parametrize(
    "value",
    ['Use when: it\'s late. Examples:\\n<example>user: "hi"</example>', "Covers:", "[file] [format]", "`ls` it"],
)
def test_prose_that_is_not_yaml_is_taken_as_written(read, value):
    document = read(f"---\ndescription: {value} \ntools: [a, b]\nturns: 3 # few\nnotes: |\n  a: b: c\n---\n")
    assert document.fields == {"description": value, "tools": ["a", "b"], "turns": 3, "notes": "a: b: c\n"}
    assert document.line_of("turns") == 4


def test_prose_may_go_on_but_never_swallows_an_indented_key(read):
    assert read("---\nabout: Use when: a\n  or b\n---").fields == {"about": "Use when: a or b"}
    with pytest.raises(DocumentError, match=":3: this is not valid YAML"):
        read("---\nabout: Use when: a\n  tools: Read\n---")


def test_keys_dates_and_times_stay_text_and_merges_work(read):
    text = "base: &b {on: yes, at: 12:30, day: 2020-01-02}\nown:\n  <<: *b\n  on: no\n---\n"
    assert read(text, "A.YML").fields["own"] == {"on": False, "at": "12:30", "day": "2020-01-02"}


def laughs(leaf, levels):
    return f"a0: &a0 {leaf}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(levels))


REFUSED = {
    ":3: a: already given on line 1": "a: 1\nb: 2\na: 3",
    ":1: the tag .* is not allowed": "a: !!python/name:os.getcwd ''",
    "over the limit of 50 levels": "- " * 100_000,
    ":2: values are nested": f"a: &a {'[' * 30}{']' * 30}\nb: {'[' * 30}*a{']' * 30}",
    "100,000 values": laughs("x", 12),
    "1,048,576 characters": laughs("x" * 50_000, 2),
    "names no earlier anchor": "a: &a [*a]",
    "over the limit of 1,048,576 bytes": "#" * 1_100_000,
    ":2: a second YAML document": "a: 1\n---\nb: 2",
    ":2: this is not valid YAML.*tabs": "a:\n\tb: 1",
    ":2: this is not UTF-8": "a: 1\nb: é".encode("cp1252"),
    ":2: control characters": "a: é\nb: \0",
    ":2: .*no-break space": "role:\n\xa0\xa0must_not: [shell]",
    ":1: .*no-break space": "a:\xa0b\nc: d",
    "expected fields": "- a",
    "starts with {{": "a: {{name}}",
    "not a valid int": "a: " + "9" * 5000,
    "<< takes a mapping": "<<: 1",
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_yaml_is_refused_with_its_cause(read, message):
    with pytest.raises(DocumentError, match=message):
        read(REFUSED[message], "card.yaml")


def test_files_that_cannot_be_read(read, tmp_path):
    with pytest.raises(DocumentError, match=":1: the front matter is never closed"):
        read("---\nname: a\n")
    with pytest.raises(DocumentError, match="No such file"):
        read_document(tmp_path / "absent.md")
    os.mkfifo(tmp_path / "pipe.md")
    with pytest.raises(DocumentError, match="not a regular file"):
        read_document(tmp_path / "pipe.md")


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
        max_leaves=8,
    )
)
def test_what_pyyaml_writes_is_read_back(value):
    assert load_yaml(yaml.safe_dump(value), "dumped") == value
