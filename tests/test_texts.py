"""Text as people keep it."""

import csv
import json

import pyarrow
import pytest
from pyarrow import parquet
from transformers import AutoTokenizer

from firefly_bridge import texts
from firefly_bridge.texts.samples import Chat, Message
from orcasaq import OrcaError

ASKED = 'Why, "really"?\nTell me.'
CHAT = Chat((Message("user", ASKED), Message("assistant", "Twö; three.")))
MESSAGES = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": "Twö; three."}]
RECORDS = {
    "openai": {"id": 1, "messages": MESSAGES, "text": "<another model's template>"},
    "parts": {"messages": [{"role": each["role"], "content": [{"text": each["content"]}]} for each in MESSAGES]},
    "sharegpt": {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": "Twö; three."}]},
    "completion": {"prompt": ASKED, "completion": "Twö; three."},
    "conversational": {"prompt": MESSAGES[:1], "completion": MESSAGES[1:]},
    "alpaca": {"instruction": ASKED, "input": "", "output": "Twö; three."},
}


@pytest.mark.parametrize("form", RECORDS)
def test_a_chat_reads_the_same_in_every_form(tmp_path, form):
    records = [RECORDS[form]] * 2
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "b.json").write_text(json.dumps(records))
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "c.parquet")
    for path in tmp_path.iterdir():
        assert texts.read_corpus(path).samples == [CHAT] * 2


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_table_as_spreadsheets_save_it(tmp_path, separator):
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["id", " Prompt", "Completion"], [1, ASKED, "Twö; three."], ["", "", ""]]
        csv.writer(file, delimiter=separator).writerows(rows)
    assert texts.read_corpus(tmp_path / "a.csv").samples == [CHAT]


def test_a_folder_gives_its_text_at_any_depth(tmp_path):
    (tmp_path / "deep/.git").mkdir(parents=True)
    files = {"a.txt": "one", "deep/b.jsonl": '"two"', "README.md": "about", "deep/.git/c.txt": "no", "d.png": "no"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert texts.read_corpus(tmp_path).samples == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,body\n1,x", "has the columns 'id', 'body'. It needs"),
        ("a.csv", "text\none, two", "line 2 has more cells"),
        ("a.csv", 'text\n"never closed', "not valid CSV"),
        ("a.parquet", "PAR1", "not a readable parquet file"),
        ("a.jsonl", '{"messages": [{"role": "narrator", "content": "x"}]}', "line 1: a message's role is 'narrator'"),
    ],
)
def test_bad_files_name_their_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(OrcaError, match=message):
        texts.read_corpus(tmp_path / name)


@pytest.mark.parametrize("where", ["owner/name/train.jsonl", "hf://datasets/owner/name", ""])
def test_a_wrong_address_says_how_to_write_one(where):
    with pytest.raises(OrcaError, match="hf://datasets/OWNER/NAME"):
        texts.read_corpus(where)


def test_chats_go_through_the_models_template(releases):
    tokenizer = AutoTokenizer.from_pretrained(releases())
    corpus = texts.Corpus("file", "", [CHAT])

    def seen():
        (window,) = texts.cut_windows(corpus, tokenizer, 500, 500)
        return tokenizer.decode(window.ids)

    tokenizer.chat_template = "{% for each in messages %}[{{ each.role }}]{{ each.content }}{% endfor %}"
    assert seen() == f"[user]{ASKED}[assistant]Twö; three."
    tokenizer.chat_template = None
    assert seen() == f"{ASKED}\nTwö; three."
    tokenizer.chat_template = "{{ raise_exception('No users!') }}"
    with pytest.raises(OrcaError, match="refuses a chat that begins user, assistant: No users!"):
        seen()
    assert texts.cut_windows(corpus._replace(name="built-in"), tokenizer, 500, 500)
    tokenizer.chat_template = """{{ "It's " + strftime_now('%B %d, %Y') + strftime_now("/%y") }}"""
    assert seen() == "It's January 01, 2025/25"


def test_a_long_window_is_filled_from_one_passage(releases):
    tokenizer = AutoTokenizer.from_pretrained(releases())
    windows = texts.cut_windows(texts.Corpus("file", "", ["word " * 30_000]), tokenizer, 50_000, 100_000)
    assert [len(window.ids) for window in windows] == [50_000, 50_000]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("pandas.tsv", "\ttext\n0\tone\n1\ttwo\n", ["one", "two"]),
        ("unquoted.tsv", 'text\n"one\ntwo\n', ['"one', "two"]),
        ("lines.json", '{"text": "one"}\r\n{"text": "two"}\r\n', ["one", "two"]),
        ("gaps.csv", "prompt,completion\none,\n,\ntwo,three\n", ["one", "two\nthree"]),
        ("dolly.jsonl", '{"instruction": "one", "context": "two", "response": "three"}', ["one\n\ntwo\nthree"]),
        ("cell.csv", 'messages\n"[{""role"": ""user"", ""content"": ""one""}]"', ["one"]),
    ],
)
def test_files_as_other_tools_write_them(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    assert list(map(texts.plain, texts.read_corpus(tmp_path / name).samples)) == expected


def test_a_system_prompt_that_chats_share_is_seen_once(releases):
    tokenizer = AutoTokenizer.from_pretrained(releases())
    system = Message("system", " ".join(map(str, range(100))))
    chats = [Chat((system, Message("user", f"{number:03} " * 30))) for number in range(100)]
    windows = texts.cut_windows(texts.Corpus("file", "", chats), tokenizer, 64, 1280)
    assert len({tuple(window.ids) for window in windows}) == len(windows) >= 20


def test_short_samples_come_from_all_over_a_file_and_fill_a_long_window(releases):
    tokenizer = AutoTokenizer.from_pretrained(releases())
    corpus = texts.Corpus("file", "", [f"{number:04}" for number in range(10_000)])
    numbers = [int(tokenizer.decode(window.ids)) for window in texts.cut_windows(corpus, tokenizer, 256, 1000)]
    assert 4000 < sorted(numbers)[125] < 6000
    assert [len(window.ids) for window in texts.cut_windows(corpus, tokenizer, 4096, 8192)] == [4096, 4096]
