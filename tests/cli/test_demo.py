import sqlite3
from contextlib import closing

from remit.testing import ApiStandIn, ToolCall
from tests.cli.shell import Terminal, remit


def play(folder, *args, **options):
    done = remit(folder, "demo", *args, REMIT_DESK_DB="shop.db", **options)
    with closing(sqlite3.connect(folder / "shop.db")) as shop:
        return done, {id: rest for id, *rest in shop.execute("SELECT id, refunded, status FROM orders")}


def test_the_demo_hands_off_changes_the_table_and_stops_a_ping_pong(tmp_path):
    done, orders = play(tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    for expected in ("rule-based", "billing → refunds", "final owner refunds · depth 2", "escalated", "limit of 4"):
        assert expected in done.stdout
    assert "\x1b" not in done.stdout
    assert orders == {"A-1001": [4900, "delivered"], "A-1002": [0, "replaced"], "A-1003": [0, "in transit"]}


def test_the_rule_based_model_reacts_to_what_is_typed(tmp_path):
    typed = [
        *("hello", "I want my money back", "a1003", "y"),
        *("refund A-1002 please", "not without a receipt", "refund A-1003", "where is order 4242?"),
        "I was charged twice for A-1002",
    ]
    done, orders = play(tmp_path, "--interactive", typed="\n".join(typed))
    assert done.returncode == 0
    for expected in ("Which order", "not without a receipt", "$129.00 was refunded", "There is no order A-4242"):
        assert expected in done.stdout
    assert "costs $35.00. We charged $35.00" in done.stdout
    assert [refunded for refunded, _ in orders.values()] == [0, 0, 12900]


def test_with_a_key_claude_is_asked(tmp_path):
    replies = [
        ToolCall("transfer_to_refunds", {"reason": "money is owed"}),
        ToolCall("issue_refund", {"order_id": "A-1001", "cents": 10_000}),
        ToolCall("issue_refund", {"order_id": "A-1001", "cents": 1234}),
        *("Refunded by the stand-in.", "Second.", "Third."),
    ]
    with ApiStandIn(replies, api_key="test", thinking=True) as api:
        done, orders = play(tmp_path, ANTHROPIC_API_KEY="test", ANTHROPIC_BASE_URL=api.url)
    assert (done.returncode, api.refused, orders["A-1001"][0]) == (0, [], 1234)
    assert "Refunded by the stand-in." in done.stdout and "$98.00 is left to refund" in done.stdout
    assert "rule-based" not in done.stdout and api.requests[0].body["model"].startswith("claude-")


def test_a_wrong_key_ends_the_demo_at_once(tmp_path):
    with ApiStandIn(api_key="right") as api:
        done, _ = play(tmp_path, ANTHROPIC_API_KEY="wrong", ANTHROPIC_BASE_URL=api.url)
    assert (done.returncode, len(api.requests)) == (1, 1)
    assert "ANTHROPIC_API_KEY" in done.stdout and "Traceback" not in done.stderr


def test_on_a_terminal_the_tree_and_the_owner_are_live(tmp_path):
    with Terminal(tmp_path, "demo", "--interactive") as terminal:
        terminal.enter("triage> ", "where is A-1003?", then="● technical")
        terminal.see("owner technical · depth 1 · Ctrl-C")
        terminal.at_prompt("technical> ")
        assert "is in transit" in terminal.text and "●" not in terminal.text
        terminal.send("\x04")
        assert terminal.exit_status() == 0


def test_small_talk_is_not_taken_for_more_about_the_last_order(tmp_path):
    done, _ = play(tmp_path, "-i", typed="refund A-1002\nn\nnice weather\nthanks\n")
    assert done.stdout.count("Run issue_refund?") == 1 and "You are welcome" in done.stdout


def test_a_narrow_terminal_cuts_no_order_number_short(tmp_path):
    done, _ = play(tmp_path, "-i", COLUMNS="40")
    assert "…" not in done.stdout and "A-1003" in done.stdout and "$129.00" in done.stdout
