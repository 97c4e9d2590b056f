"""The shop's database: orders, vouchers, and help articles with a full-text index."""

import re
import sqlite3

ORDERS = [("A100", "desk lamp", 45, 40), ("B200", "kettle", 30, 6)]
ARTICLES = [
    ("Refunds", "We refund an order in full within 30 days of delivery."),
    ("Vouchers", "When it is too late for a refund, we offer a voucher for half the price."),
    ("Delivery", "A parcel takes three working days."),
]


def seeded() -> sqlite3.Connection:
    db = sqlite3.connect(":memory:", check_same_thread=False)  # tools run in threads
    db.row_factory = sqlite3.Row
    db.executescript("""
        CREATE TABLE orders (id PRIMARY KEY, item, price_usd, days_since_delivery, refunded DEFAULT 0);
        CREATE TABLE vouchers (order_id PRIMARY KEY, usd);
        CREATE VIRTUAL TABLE articles USING fts5(title, body, tokenize=porter);
    """)
    db.executemany("INSERT INTO orders VALUES (?, ?, ?, ?, 0)", ORDERS)
    db.executemany("INSERT INTO articles VALUES (?, ?)", ARTICLES)
    return db


def search(db: sqlite3.Connection, query: str) -> list[str]:
    words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)) or '""'
    rows = db.execute("SELECT body FROM articles WHERE articles MATCH ? ORDER BY rank LIMIT 2", [words])
    return [row["body"] for row in rows]
