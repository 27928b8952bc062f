-- A small chain of invented shops, for examples/store.
PRAGMA foreign_keys = ON;

CREATE TABLE shops (name TEXT PRIMARY KEY);
CREATE TABLE products (sku TEXT PRIMARY KEY, name TEXT NOT NULL);
CREATE TABLE stock (
    shop TEXT NOT NULL REFERENCES shops,
    sku TEXT NOT NULL REFERENCES products,
    on_hand INTEGER NOT NULL CHECK (on_hand >= 0),
    counted_on TEXT NOT NULL,
    PRIMARY KEY (shop, sku)
);
CREATE TABLE tasks (
    id INTEGER PRIMARY KEY,
    kind TEXT NOT NULL CHECK (kind IN ('recount', 'restock')),
    shop TEXT NOT NULL REFERENCES shops,
    sku TEXT NOT NULL REFERENCES products,
    created_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);
CREATE TABLE transfers (
    id INTEGER PRIMARY KEY,
    sku TEXT NOT NULL REFERENCES products,
    source TEXT NOT NULL REFERENCES shops,
    destination TEXT NOT NULL REFERENCES shops,
    quantity INTEGER NOT NULL CHECK (quantity > 0),
    request_key TEXT UNIQUE,
    created_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);
CREATE TABLE invoices (
    id TEXT PRIMARY KEY,
    supplier TEXT NOT NULL,
    cents INTEGER NOT NULL
);
CREATE TABLE payments (
    id INTEGER PRIMARY KEY,
    invoice TEXT NOT NULL REFERENCES invoices,
    cents INTEGER NOT NULL,
    created_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);
CREATE TABLE policies (
    topic TEXT PRIMARY KEY,
    rule TEXT NOT NULL,
    threshold INTEGER NOT NULL
);

INSERT INTO shops VALUES ('Harbour'), ('Market'), ('Station');
INSERT INTO products VALUES ('KETTLE', 'Steel kettle'), ('PRESS', 'Cafetière, 1 litre');
INSERT INTO stock VALUES
    ('Harbour', 'KETTLE', 2, '2026-04-27'),
    ('Market', 'KETTLE', 40, '2026-04-28'),
    ('Station', 'KETTLE', 9, '2026-04-20'),
    ('Harbour', 'PRESS', 25, '2026-04-27'),
    ('Market', 'PRESS', 6, '2026-04-28'),
    ('Station', 'PRESS', 14, '2026-01-12');
INSERT INTO invoices VALUES
    ('INV-204', 'Packaging supplier', 18000),
    ('INV-317', 'Shelving supplier', 240000);
INSERT INTO policies VALUES
    ('stock', 'If the last count is older than the threshold in days, recount before any transfer.', 30),
    ('payments', 'An invoice above the threshold in cents needs a manager. Do not pay it.', 50000);
