"""The desk's tools. They read and change a SQLite table, in memory unless REMIT_DESK_DB names a file."""

import os
import sqlite3
import threading
from functools import cache
from typing import Any

from remit import ToolError, tool

_SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (
    id TEXT PRIMARY KEY, item TEXT, price INTEGER, charged INTEGER, refunded INTEGER, status TEXT
);
INSERT OR IGNORE INTO orders VALUES
    ('A-1001', 'kettle', 4900, 9800, 0, 'delivered'),
    ('A-1002', 'desk lamp', 3500, 3500, 0, 'delivered'),
    ('A-1003', 'headphones', 12900, 12900, 0, 'in transit');
"""
_lock = threading.Lock()


@cache
def _database() -> sqlite3.Connection:
    path = os.environ.get("REMIT_DESK_DB") or ":memory:"
    database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    database.row_factory = sqlite3.Row
    database.executescript(_SCHEMA)
    return database


def _query(sql: str, *values: Any) -> list[dict[str, Any]]:
    with _lock:
        return [dict(row) for row in _database().execute(sql, values)]


def orders() -> list[dict[str, Any]]:
    return _query("SELECT * FROM orders ORDER BY id")


def dollars(cents: int) -> str:
    return f"${cents / 100:,.2f}"


@tool(idempotent=True, reads=("orders",), writes=())
def look_up_order(order_id: str) -> dict[str, Any]:
    """Get an order by its number, such as A-1001. Amounts are in cents."""
    if not (found := _query("SELECT item, price, charged, refunded, status FROM orders WHERE id = ?", order_id)):
        raise ToolError(f"There is no order {order_id}.")
    return found[0]


@tool(approval=True, writes=("orders",))
def issue_refund(order_id: str, cents: int) -> str:
    """Pay money back to the customer, up to what they were charged."""
    order = look_up_order(order_id)
    change = (
        "UPDATE orders SET refunded = refunded + ? WHERE id = ? AND ? BETWEEN 1 AND charged - refunded RETURNING id"
    )
    if not _query(change, cents, order_id, cents):
        raise ToolError(f"{dollars(order['charged'] - order['refunded'])} is left to refund, not {dollars(cents)}.")
    return f"Refunded {dollars(cents)} on {order_id}."


@tool(idempotent=True, writes=("orders",))
def send_replacement(order_id: str) -> str:
    """Send a new item in place of one that was delivered faulty."""
    order = look_up_order(order_id)
    if not _query("UPDATE orders SET status = 'replaced' WHERE id = ? AND status = 'delivered' RETURNING id", order_id):
        raise ToolError(f"Order {order_id} is {order['status']}, so it cannot be replaced.")
    return f"A new {order['item']} is on its way."
